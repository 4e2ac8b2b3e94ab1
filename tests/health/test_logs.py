import json
import re

import pytest

from task_coordinator import schedule, schedule_many
from tests.support import handler

HANDLERS = {
    "quick": handler("nothing", retries=1),
    "fail": handler("fail", retries=1, backoff="0s"),
    "slow": handler("sleep", timeout="200ms"),
    "nap": handler("snooze"),
    "die": handler("die"),
}
ONE = ("--processes", "1")
FORMATTER = """
import json, logging

class AsJson(logging.Formatter):
    def format(self, record):
        fields = {name: getattr(record, name, None) for name in ("job_id", "method", "attempt")}
        error = record.exc_info and repr(record.exc_info[1])
        return json.dumps({**fields, "level": record.levelname, "error": error})
"""


def test_each_attempt_gets_a_readable_line_and_params_get_none(site):
    site.configure(JOB_HANDLERS=HANDLERS)
    ids = {name: schedule(name, {"card": "4111-1111", "delay": "1h"}).pk for name in HANDLERS}
    output = site.burst(*ONE, "--verbosity", "2").output
    for line in (
        r"^Serving die, fail, nap, quick, slow",
        rf"INFO .* quick #{ids['quick']} succeeded in [\d.]+ m?s$",
        rf"WARNING .* fail #{ids['fail']} failed on attempt 1, and is due again in 0s: Runtime",
        rf"ERROR .* fail #{ids['fail']} failed on attempt 2: RuntimeError.*\nTraceback",
        rf"ERROR .* slow #{ids['slow']} timed out on attempt 1",
        rf"ERROR .* die #{ids['die']} timed out on attempt 1: .*SIGKILL",
        rf"INFO .* nap #{ids['nap']} snoozes for 1h$",
    ):
        assert len(re.findall(line, output, re.MULTILINE)) == 1, line
    assert "4111" not in output


def test_flood_of_successes_is_summed_up_and_none_goes_missing(site):
    site.configure(JOB_HANDLERS=HANDLERS)
    schedule_many("quick", [{}] * 2000)
    output = site.burst(*ONE).output
    lines = output.count(" succeeded in ")
    summed = re.findall(r"([\d,]+) more jobs? succeeded \(\1 quick\)", output)
    assert summed and lines + sum(int(n.replace(",", "")) for n in summed) == 2000


@pytest.mark.postgres
@pytest.mark.parametrize(("verbosity", "lines"), [("0", 0), ("2", 60)])
def test_verbosity_decides_how_many_successes_are_printed(site, verbosity, lines):
    site.configure(JOB_HANDLERS=HANDLERS)
    schedule_many("quick", [{}] * 60), schedule("fail")
    output = site.burst(*ONE, "--verbosity", verbosity).output
    assert output.count("succeeded") == lines
    assert "failed on attempt 2" in output


@pytest.mark.postgres
def test_sites_own_logging_gets_fields_and_exceptions_and_nothing_is_printed_twice(site):
    logging_settings = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": "as_json.AsJson"}},
        "handlers": {"out": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["out"], "level": "INFO"},
    }
    site.configure(JOB_HANDLERS=HANDLERS)
    site.write_module("as_json", FORMATTER)
    job = schedule("fail", {"times": 1})
    _, *lines = site.burst(*ONE, settings={"LOGGING": logging_settings}).output.splitlines()
    about = {"job_id": job.pk, "method": "fail"}
    assert [*map(json.loads, lines)] == [
        about | {"attempt": 1, "level": "WARNING", "error": "RuntimeError('Out of paper')"},
        about | {"attempt": 2, "level": "INFO", "error": None},
    ]
