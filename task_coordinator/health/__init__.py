"""The one set of queries behind the admin, `jobstatus` and the metrics. Each read is bounded."""
