"""Phrases that many messages share."""


def and_more(left_out: int, separator: str = " ", noun: str = "") -> str:
    """Returns the end of a list that was cut short, like " and 3 more". It is empty if nothing was left out."""
    return f"{separator}and {left_out:,} more {noun}".rstrip() if left_out > 0 else ""
