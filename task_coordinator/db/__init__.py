"""The one place that knows PostgreSQL from SQLite."""
