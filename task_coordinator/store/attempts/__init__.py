"""What a worker does to jobs: claim them, and record how their attempts ended."""
