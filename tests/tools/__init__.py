"""Programs that `make bench` and `make chaos` run. They use the rig in tests/support."""
