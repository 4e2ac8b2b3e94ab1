"""Checks that processors with nothing to do are idle, by what they cost."""

import time

WINDOW, TRIES = 2.0, 8
#: The most that one processor may use in a second. Its heartbeat and its polls need a part of it.
BUDGET = {"CPU seconds": 0.06, "bytes of WAL": 4000, "transactions that write": 8}


def assert_settles(postgres, database, processors):
    __tracebackhide__ = True
    cost = least_cost(postgres, database, processors, BUDGET)
    assert _is_within(cost, BUDGET), f"Not settled. Each second it uses: {cost}"


def least_cost(postgres, database, processors, budget):
    """What a processor uses each second, in the first window within the budget, or the last."""
    with postgres.connect(database) as connection:
        for _ in range(TRIES):
            began, before = time.monotonic(), _usage(connection, processors)
            time.sleep(WINDOW)
            after, seconds = _usage(connection, processors), time.monotonic() - began
            cost = {
                name: (new - old) / seconds / len(processors)
                for name, old, new in zip(budget, before, after, strict=True)
            }
            if _is_within(cost, budget):
                break
    return cost


def _is_within(cost, budget):
    return all(cost[name] <= budget[name] for name in budget)


def _usage(connection, processors):
    wal, transactions = connection.execute(
        """SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint,
            txid_snapshot_xmax(txid_current_snapshot())"""
    ).fetchone()
    processes = [process for processor in processors for process in processor.tree()]
    return sum(sum(process.cpu_times()[:2]) for process in processes), wal, transactions
