"""The time of an event, as the head service's decisions are given it."""

from __future__ import annotations

from typing import NamedTuple


class Now(NamedTuple):
    monotonic: float
    # Only for times that people read.
    wall: float
