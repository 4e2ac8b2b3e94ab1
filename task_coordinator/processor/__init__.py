"""Runs jobs: a supervisor or an embedded Processor, its upkeep loops, and its workers."""
