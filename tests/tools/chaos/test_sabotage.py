"""The checker objects to a real run of a broken package."""

import pytest

from .checks import guarantees, judge
from .cluster import Cluster
from .runner import run
from .sabotage import SABOTAGES, Sabotage


@pytest.mark.slow
@pytest.mark.postgres
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "faults", "check", "objection"),
    [
        ("fencing", ["zombie", "cut-connections"], guarantees.fencing, "is at attempt"),
        ("claim-lock", ["deploy", "slow-network"], guarantees.starts, "times, and may 1"),
        ("tick-uniqueness", ["slow-network"], guarantees.ticks, "made 2 jobs"),
    ],
)
def test_checker_objects_to_sabotage(tmp_path, name, faults, check, objection):
    evidence, _ = run(tmp_path, 1, 6, 3000, faults, SABOTAGES[name])
    finding = judge(check, evidence)
    assert any(objection in line for line in finding.objections), str(finding)


@pytest.mark.parametrize("name", SABOTAGES)
def test_sabotage_still_applies(tmp_path, name):
    package = Cluster(tmp_path).package
    SABOTAGES[name].edit(package)
    for file, _, _ in SABOTAGES[name].edits:
        if file.endswith(".py"):
            compile((package / file).read_text(), file, "exec")


def test_sabotage_that_no_longer_applies_says_so(tmp_path):
    with pytest.raises(LookupError, match="no longer has 'absent'"):
        Sabotage([("apps.py", "absent", "")]).edit(Cluster(tmp_path).package)
