"""The checker: one function for each promise, which takes the evidence and fills in a finding."""

from . import guarantees, options, overlaps
from .finding import Finding

CHECKS = {
    guarantees.transactions: "1. A job exists if and only if its transaction commits",
    guarantees.due_times: "2. A job never starts before it is due",
    guarantees.starts: "3. No duplicates",
    guarantees.endings: "4. Nothing is lost in silence",
    guarantees.fencing: "5. An attempt that lost its claim changes nothing",
    guarantees.ticks: "6. A tick makes at most one job",
    overlaps.overlaps: "7. Never two at once",
    options.atomic_writes: "An atomic job's writes commit with its success, or not at all",
    options.serial_order: "The jobs of a serial key run in order",
    options.limits: "Limits hold across all processors",
    options.dependencies: "A job waits for the jobs that it comes after",
    options.idleness: "Processors are idle once nothing is due",
    options.processors: "Processors ride out every fault, and exit 0 when told to stop",
}


def judge(check, evidence):
    finding = Finding(CHECKS[check])
    check(evidence, finding)
    return finding
