import pytest

from task_coordinator import schedule
from tests.support import handler, holds_for, wait_until

pytestmark = pytest.mark.postgres


def is_touched_again(path):
    path.unlink(missing_ok=True)
    wait_until(path.exists)


def test_file_is_touched_while_a_handler_hogs_its_worker_and_not_while_cut_off(
    site, proxy, ledger, tmp_path
):
    site.configure(JOB_HANDLERS={"hog": handler("hold_the_gil")}, TASK_COORDINATOR={"LEASE": "2s"})
    path = tmp_path / "alive"
    processor = site.start("--processes", "1", "--health-file", str(path), via=proxy)
    ledger.wait("start", schedule("hog"))
    is_touched_again(path)

    proxy.refuse()
    proxy.cut()
    processor.wait_for_output("The heartbeat cannot use the database")
    path.unlink()
    holds_for(lambda: not path.exists(), 1.5)
    proxy.heal()
    wait_until(path.exists)


def test_path_that_cannot_be_written_is_refused(site, tmp_path):
    process = site.manage("runprocessor", "--health-file", str(tmp_path / "missing" / "alive"))
    assert process.returncode != 0 and "--health-file" in process.output
