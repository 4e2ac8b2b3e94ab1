"""Runs a mix of jobs through a storm of faults, then holds what happened against the guarantees.

project/     the site under test: its handlers, and the producer that schedules jobs
cluster.py   PostgreSQL and several hosts, each a processor behind a proxy of its own
faults.py    what goes wrong, and when
evidence.py  the ledgers, which are kept outside the database, and the rows
checks/      the checker
sabotage.py  ways to break the package, which the checker must notice
"""
