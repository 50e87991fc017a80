"""The releases of Ray that are tested."""

import re

OLDEST, FIRST_WITH_TOKENS, NEWEST = (2, 44), (2, 52), (2, 61)
# What we install, and advise.
REQUIREMENT = "ray[default]>={}.{},<{}.{}".format(*FIRST_WITH_TOKENS, NEWEST[0], NEWEST[1] + 1)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
