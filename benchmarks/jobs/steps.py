"""Times steps, once start-up is over on every rank."""

import statistics
import time
import uuid
from pathlib import Path

WARM_UP, TIMED = 50, 400
SHARED = Path("/opt/shared")


def median_step(step):
    seconds = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])


def median_step_in_turns(step):
    """See benchmarks/turns.py. The few steps that span a pause do not move the median."""
    (SHARED / f"ready-{uuid.uuid4()}").touch()
    while not (SHARED / "go").exists():
        time.sleep(0.1)
    seconds = median_step(step)
    (SHARED / "done").touch()
    return seconds
