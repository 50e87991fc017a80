"""Phrases that many messages share."""

from typing import Sequence


def and_more(left_out: int, separator: str = " ", noun: str = "") -> str:
    """Returns the end of a list that was cut short, like " and 3 more". It is empty if nothing was left out."""
    return f"{separator}and {left_out:,} more {noun}".rstrip() if left_out > 0 else ""


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Returns a list like "a, b, c and 4 more"."""
    return ", ".join(names[:most]) + and_more(len(names) - most)
