"""Bounded reads of the job table, for the admin, `jobstatus` and the metrics."""
