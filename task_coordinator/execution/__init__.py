"""One attempt: calling the handler, judging what it did, and cleaning up after it."""
