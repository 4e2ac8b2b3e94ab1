"""The processes of `runprocessor`."""
