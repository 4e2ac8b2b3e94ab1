"""Schedules, and the jobs that their ticks add."""
