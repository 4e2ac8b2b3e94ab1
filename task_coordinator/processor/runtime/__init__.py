"""What workers, upkeep and the supervisor all use."""
