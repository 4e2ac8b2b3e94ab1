"""What holds across processors: leases, pauses and limits."""
