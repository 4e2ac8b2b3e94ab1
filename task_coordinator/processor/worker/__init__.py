"""A worker: it claims jobs, runs them in its slots, and records their outcomes."""
