"""The faults. Each ends by itself, and tells whether it hit anything."""

import contextlib
import itertools
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support import GROUP, SUPERVISOR, TO_CLIENT, TO_SERVER, TREE, wait_until

from .evidence import Freeze
from .project import trail
from .project.methods import LEASE

SECONDS_APART = 0.85
FURTHER_TRIES = 5
ROLES = [None, None, "dispatcher", "heartbeat", "coordinator", "housekeeper", "listener"]
_CLAIMED_BY = """SELECT job.id FROM task_coordinator_job job
    JOIN chaos_processor known ON known.id = job.processor WHERE known.pid = %s"""
_RUNNING = f"{_CLAIMED_BY} AND status = 'running' AND method LIKE %s"
_NOT_TAKEN_OVER = f"{_CLAIMED_BY} AND finished_at IS NULL AND job.id = ANY(%s::bigint[])"

#: By name: the function, and what it occupies.
FAULTS = {}


def fault(part):
    def register(function):
        FAULTS[function.__name__.replace("_", "-")] = (function, part)
        return function

    return register


@fault("machine")
def kill_worker(host, dice):
    return _signal_a_worker(host, dice, signal.SIGKILL) is not None


@fault("machine")
def kill_supervisor(host, dice):
    host.dismiss(-signal.SIGKILL).kill(SUPERVISOR)
    return True


@fault("machine")
def kill_host(host, dice):
    host.dismiss(-signal.SIGKILL).kill(TREE)
    return True


@fault("machine")
def freeze_worker(host, dice):
    if worker := _signal_a_worker(host, dice, signal.SIGSTOP):
        _pause(dice)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
    return worker is not None


@fault("machine")
def freeze_supervisor(host, dice):
    host.processor.freeze(SUPERVISOR)
    _pause(dice)
    host.processor.thaw(SUPERVISOR)
    return True


@fault("machine")
def freeze_host(host, dice):
    with _frozen(host):
        _pause(dice)
    return True


@fault("machine")
def zombie(host, dice):
    """Freezes a host in the middle of a job, and thaws it once others have taken its jobs."""
    ask, pid = host.cluster.ask, host.processor.pid
    if not _wait_at_most(2 * LEASE, lambda: ask(_RUNNING, pid, "long")):
        return False
    with _frozen(host):
        jobs = _wait_at_most(LEASE, lambda: ask(_RUNNING, pid, "%"))
        is_taken = jobs and _wait_at_most(5 * LEASE, lambda: ask(_NOT_TAKEN_OVER, pid, jobs) == [])
        time.sleep(dice.uniform(0, 0.3))
    return bool(is_taken)


@fault("machine")
def deploy(host, dice):
    """The new processor starts while the old one finishes its jobs."""
    host.dismiss(0).signal(signal.SIGTERM, dice.choice([SUPERVISOR, GROUP]))
    return True


@fault("machine")
def impatient_deploy(host, dice):
    old = host.dismiss(0)
    old.signal(signal.SIGTERM)
    old.signal(signal.SIGINT)
    return True


@fault("network")
def cut_connections(host, dice):
    return host.proxy.cut(dice.choice(ROLES), dice.choice([None, TO_CLIENT, TO_SERVER])) > 0


@fault("network")
def partition(host, dice):
    """Nothing passes. Then either it all arrives late, or it is lost."""
    drop = host.proxy.drop(dice.choice(ROLES))
    _pause(dice)
    if dice.random() < 0.5:
        host.proxy.cut(drop.role)
    host.proxy.heal()
    return drop.hits > 0


@fault("network")
def lose_replies(host, dice):
    """Claims and outcomes commit, and their worker never hears of it."""
    return _lose(host.proxy, host.proxy.drop("dispatcher", TO_CLIENT))


@fault("network")
def late_requests(host, dice):
    """A claim arrives after its worker has given that connection up and opened another."""
    drop = host.proxy.drop("dispatcher", TO_SERVER, new=False)
    _wait_at_most(LEASE, lambda: drop.hits)
    host.proxy.cut("dispatcher", TO_CLIENT)
    time.sleep(dice.uniform(0.1, 1))
    host.proxy.heal()
    return drop.hits > 0


@fault("network")
def slow_network(host, dice):
    delay = host.proxy.delay(dice.uniform(0.01, 0.3))
    _pause(dice)
    host.proxy.heal()
    return delay.hits > 0


@fault("producer_network")
def lose_commit(cluster, dice):
    """The producer's COMMIT is lost, or the reply to it."""
    proxy = cluster.producer_proxy
    return _lose(proxy, proxy.drop(None, dice.choice([TO_CLIENT, TO_SERVER]), after=b"COMMIT"))


@fault("database")
def crash_postgres(cluster, dice):
    cluster.postgres.crash()
    _pause(dice, 0.75)
    cluster.postgres.start()
    return True


@fault("database")
def restart_postgres(cluster, dice):
    cluster.postgres.restart()
    return True


def storm(cluster, seed, seconds, names):
    """Injects faults, which overlap, for `seconds`. Counts those that hit something.

    The seed fixes their order and their lengths. Where each lands depends on what is free.
    """
    dice, deadline = random.Random(seed), time.monotonic() + seconds
    deck = itertools.chain.from_iterable(dice.sample(names, len(names)) for _ in itertools.count())
    hits = _deal(cluster, dice, itertools.takewhile(lambda _: time.monotonic() < deadline, deck))
    # Some checks have a case only after one kind of fault, so each kind must hit at least once.
    for _ in range(FURTHER_TRIES):
        hits += _deal(cluster, dice, [name for name in names if not hits[name]])
    return hits


def _deal(cluster, dice, names):
    due, injected = time.monotonic(), []
    with ThreadPoolExecutor(2 * len(cluster.hosts) + 2) as pool:
        for name in names:
            _revive(cluster)
            time.sleep(max(due - time.monotonic(), 0))
            function, part = FAULTS[name]
            own_dice = random.Random(dice.random())
            target = _occupy(cluster, part, own_dice)
            injected.append((name, pool.submit(_inject, function, target, part, own_dice)))
            due += SECONDS_APART
    return Counter(name for name, has_hit in injected if has_hit.result())


def _occupy(cluster, part, dice):
    hosts = dice.sample(cluster.hosts, len(cluster.hosts))
    targets = [cluster] if hasattr(cluster, part) else hosts

    def take():
        return next((t for t in targets if getattr(t, part).acquire(blocking=False)), None)

    return wait_until(take, 120, f"a free {part}")


def _inject(function, target, part, dice):
    try:
        if part == "machine":
            target.wait_until_serving()
        has_hit = function(target, dice)
        if part == "machine" and target.processor is None:
            target.wait_until_serving()
        return has_hit
    finally:
        getattr(target, part).release()


def _revive(cluster):
    for host in cluster.hosts:
        if host.machine.acquire(blocking=False):
            host.revive()
            host.machine.release()


@contextlib.contextmanager
def _frozen(host):
    processor, since = host.processor, trail.now()
    processor.freeze()
    pids = {process.pid for process in processor.tree()}
    try:
        yield
    finally:
        processor.thaw()
        host.cluster.freezes.append(Freeze(pids, since, trail.now()))


def _signal_a_worker(host, dice, signum):
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        worker = dice.choice(host.processor.workers())
        worker.send_signal(signum)
        return worker
    return None


def _lose(proxy, drop):
    _wait_at_most(LEASE, lambda: drop.hits)
    proxy.cut(drop.role)
    proxy.heal()
    return drop.hits > 0


def _pause(dice, leases=2):
    """On either side of the lease, so that some outages are survived and some are not."""
    time.sleep(dice.uniform(0.1, leases) * LEASE)


def _wait_at_most(seconds, condition):
    with contextlib.suppress(AssertionError):
        return wait_until(condition, seconds, "a chance", interval=0.1)
    return None
