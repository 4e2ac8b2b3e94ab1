"""The settings, each parsed once into frozen values."""
