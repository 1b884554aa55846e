"""The logger "blasplan". It hears only of slow, rare things, so a known call never asks it."""

import logging
import time

logger = logging.getLogger("blasplan")
clock = time.perf_counter


def is_heard() -> bool:
    """Ask this before a report whose values take long to make."""
    return logger.isEnabledFor(logging.INFO)


def report(start: float, message: str, *values: object) -> None:
    """Say what has been done since `clock` gave `start`, and how long that took."""
    logger.info(message + " in %.2f ms", *values, 1e3 * (clock() - start), stacklevel=2)
