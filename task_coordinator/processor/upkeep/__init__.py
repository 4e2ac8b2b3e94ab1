"""What a processor does besides running handlers. Each kind is a `Chore`."""
