from .driver import background, callers, driver

__all__ = ["background", "callers", "driver"]
