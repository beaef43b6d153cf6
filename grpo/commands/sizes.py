"""Puts sizes into words."""

import math


def gigabytes(count: float) -> str:
    """Rounds a number of bytes up, to a tenth of a gigabyte."""
    return f"{math.ceil(round(count) / 1e8) / 10:,.1f} GB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
