"""What callers do to jobs: add, cancel, retry, reschedule and delete them."""
