"""Times training steps, once start-up is over on every rank."""

import statistics
import time

WARM_UP, TIMED = 100, 400


def median_step(step):
    seconds = []
    for _ in range(WARM_UP + TIMED):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])
