"""Which jobs a processor takes, in what order, and that each starts once."""

from collections import Counter
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone

from task_coordinator import Processor, schedule, schedule_many
from task_coordinator.exceptions import UnknownMethod
from task_coordinator.models import Job
from task_coordinator.processor.worker import claim_policy, dispatcher
from tests.support import holds_for, wait_for_status, wait_until
from tests.support.factories import JobFactory
from tests.testapp.unruly import entry

ONE = ("--processes", "1")
slow = pytest.mark.slow


def drain(*methods, **options):
    with Processor(methods or None, **options):
        wait_until(lambda: not Job.objects.filter(finished_at=None).exists())


@pytest.mark.parametrize("retries", [0, 1])
def test_higher_priority_goes_first_and_then_the_oldest_due(site, ledger, retries):
    site.configure(JOB_HANDLERS={name: entry("echo", retries=retries) for name in "ab"})
    now = timezone.now()
    plan = [("a", 100, 1), ("b", 5, 9), ("b", 5, 2), ("a", 0, 8), ("a", 0, 3), ("b", -100, 60)]
    jobs = [
        schedule(method, {}, now - timedelta(minutes=age), priority=priority)
        for method, priority, age in reversed(plan)
    ]

    drain()

    assert [entry.job for entry in ledger.entries("start")] == [job.pk for job in reversed(jobs)]


def test_methods_take_turns_so_a_flood_starves_nobody(site, ledger):
    site.configure(JOB_HANDLERS={name: entry("echo") for name in ("flood", "few")})
    schedule_many("flood", [{}] * 50)
    schedule_many("few", [{}] * 3)

    drain()

    assert [entry.method for entry in ledger.entries("start")][:6].count("few") == 3


@pytest.mark.parametrize("method", ["flood", "other"])
def test_urgent_job_overtakes_a_backlog_that_is_under_way(site, ledger, method):
    site.configure(JOB_HANDLERS={name: entry("sleep", retries=1) for name in ("flood", "other")})
    schedule_many("flood", [{"seconds": 0.02}] * 2000)

    with Processor():
        ledger.wait("start", count=3)
        wait_for_status(schedule(method, {"seconds": 0}, priority=1), "succeeded")

    assert Job.objects.filter(status="ready").count() > 1500


@pytest.mark.postgres
def test_job_that_commits_behind_the_claims_position_is_found(site, ledger, postgres):
    site.configure(JOB_HANDLERS={"sleep": entry("sleep")}, TASK_COORDINATOR={"NOTIFY": False})
    schedule_many("sleep", [{"seconds": 0.02}] * 2000)

    with Processor():
        ledger.wait("start", count=3)
        late = JobFactory(method="sleep", params={"seconds": 0})
        wait_for_status(late, "succeeded")

    assert Job.objects.filter(status="ready").count() > 1500


@pytest.mark.parametrize("retries", [0, 1])
def test_slow_job_does_not_hold_up_the_quick_ones_behind_it(site, ledger, retries):
    site.configure(JOB_HANDLERS={"hold": entry("hold", retries=retries)})
    ledger.open_gate("open")
    quick = [{"gate": "open"}] * 100
    long = schedule_many("hold", [*quick, {}, *quick])[100]

    with Processor(), Processor():
        try:
            wait_until(lambda: Job.objects.filter(status="succeeded", attempt=1).count() == 200)
            assert wait_for_status(long, "running").attempt == 1
        finally:
            ledger.open_gate()

    assert ledger.count("start") == 201


def test_timeout_runs_from_the_real_start(site, ledger, monkeypatch):
    monkeypatch.setattr(claim_policy, "PREFETCH_SECONDS", 60)
    monkeypatch.setattr(dispatcher, "HAND_BACK_AFTER", 60)
    site.configure(JOB_HANDLERS={"hold": entry("hold", retries=1)})
    ledger.open_gate("open")
    _, blocker = schedule_many("hold", [{"gate": "open"}, {}])
    prefetched = schedule("hold", {"gate": "last"}, timeout="2s")

    with Processor():
        try:
            ledger.wait("start", blocker)
            wait_for_status(prefetched, "running")
            holds_for(lambda: not ledger.count("start", prefetched), 2.1)
            ledger.open_gate()
            ledger.wait("start", prefetched)
            holds_for(lambda: not ledger.count("end", prefetched), 0.4)
        finally:
            ledger.open_gate()
            ledger.open_gate("last")

    assert wait_for_status(prefetched, "succeeded").attempt == 1


@pytest.mark.parametrize("names", [("hold", "async_hold"), ("hold_in_a_sync_call",) * 2])
def test_sync_and_async_handlers_fill_the_slots_and_never_exceed_them(site, ledger, names):
    site.configure(JOB_HANDLERS={"a": entry(names[0]), "b": entry(names[1], retries=1)})
    for method in "ab":
        schedule_many(method, [{}] * 20)

    with Processor(concurrency=6):
        try:
            ledger.wait("start", count=6)
        finally:
            ledger.open_gate()
        ledger.wait("end", count=40)

    assert ledger.peak() == 6


@pytest.mark.postgres
def test_outcome_whose_row_a_caller_has_locked_waits_and_holds_up_no_other(site, ledger):
    site.configure(JOB_HANDLERS={"hold": entry("hold")})
    jobs = schedule_many("hold", [{}] * 10)

    with Processor(concurrency=2):
        ledger.wait("start", jobs[0])
        with transaction.atomic():
            Job.objects.select_for_update().get(pk=jobs[0].pk)
            ledger.open_gate()
            wait_until(lambda: Job.objects.filter(status="succeeded").count() == 9)
        wait_for_status(jobs[0], "succeeded")

    assert ledger.count("start") == 10


def test_burst_serves_only_what_its_globs_choose_and_what_is_due(site):
    methods = ["mail.send", "mail.digest", "mail.bounce", "report"]
    site.configure(JOB_HANDLERS={name: entry("fail", retries=1, backoff="0s") for name in methods})
    served = schedule("mail.send", {"times": 1})
    dependant = schedule("mail.bounce", {"times": 0}, after=served)
    left = [schedule("mail.digest"), schedule("report"), schedule("mail.send", delay="1h")]
    left.append(JobFactory(method="mail.of_the_next_release"))
    before = list(Job.objects.filter(pk__in=[job.pk for job in left]).order_by("id").values())

    site.burst(*ONE, "--method", "mail.*", "--exclude-method", "*digest")

    assert [job.wait("0s").status for job in (served, dependant)] == ["succeeded"] * 2
    assert list(Job.objects.exclude(status="succeeded").order_by("id").values()) == before


def test_embedded_processor_refuses_a_method_that_matches_nothing(site):
    with pytest.raises(UnknownMethod, match='Did you mean "echo"'):
        Processor(["ehco"])


@slow
@pytest.mark.parametrize(("retries", "slots"), [(0, "1"), (2, "4")])
@pytest.mark.timeout(300)
def test_ten_thousand_jobs_over_three_processors_start_once_each(site, ledger, retries, slots):
    names = ("echo", "async_echo")
    site.configure(JOB_HANDLERS={name: entry(name, retries=retries) for name in names})
    processors = [site.start(*ONE, "--concurrency", slots) for _ in range(3)]
    jobs = [job for name in names for job in schedule_many(name, [{}] * 5000)]

    wait_until(lambda: not Job.objects.filter(finished_at=None).exists(), 240, interval=0.5)

    assert [processor.stop() for processor in processors] == [0] * 3
    assert Counter(entry.job for entry in ledger.entries("start")) == {job.pk: 1 for job in jobs}
    assert Job.objects.filter(status="succeeded", attempt=1).count() == 10_000
    assert not any("WARNING" in processor.output for processor in processors)
    if connection.vendor == "postgresql":
        assert len({entry.pid for entry in ledger.entries("start")}) == 3


@pytest.mark.sqlite
@slow
def test_long_write_on_sqlite_delays_outcomes_and_loses_none(site, ledger):
    site.configure(JOB_HANDLERS={"hold": entry("hold")}, TASK_COORDINATOR={"LEASE": "500ms"})
    job = schedule("hold")
    impatient = {"default": site.database(OPTIONS={"timeout": 0.05})}
    processors = [site.start(*ONE, settings={"DATABASES": impatient}) for _ in range(2)]
    ledger.wait("start", job)

    with transaction.atomic():
        later = schedule("hold")
        ledger.open_gate()
        ledger.wait("end", job)
        holds_for(lambda: ledger.count("start") == 1, 2)

    assert [wait_for_status(each, "succeeded").attempt for each in (job, later)] == [1, 1]
    assert not any("WARNING" in processor.output for processor in processors)
