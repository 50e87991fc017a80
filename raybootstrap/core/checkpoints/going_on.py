"""Counts the signs that a job's ranks have gone on since its last write."""

from __future__ import annotations

from collections import Counter
from operator import attrgetter
from typing import Callable, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints.samples import ProcessSigns

# A rank that has printed this often is one that reports as it trains.
TALKATIVE_LINES = 3
COLLECTIVES, STEPS, WORK = attrgetter("collectives"), attrgetter("steps"), attrgetter("work")


class Signs(NamedTuple):
    processes: Sequence[ProcessSigns] = ()
    # How often each rank has printed. A progress bar counts under None.
    printed: Mapping[int | None, int] = {}
    # How many times all ranks have met at `raybootstrap.job.barrier`.
    barriers: int = 0


class GoingOn:
    def __init__(self, needs_every_rank: bool) -> None:
        """A driver's actors take turns, so for a driver any one of them will do."""
        self._enough = all if needs_every_rank else any
        # How many samples have shown that the ranks trained, and how many only that they ran.
        self.trained = self.ran = 0
        self.is_saving = self.has_stepped = False
        self._last_trained: Signs | None = None
        self._last_ran: Signs | None = None

    def observe(self, signs: Signs) -> None:
        was_saving, self.is_saving = self.is_saving, any(process.is_saving for process in signs.processes)
        if not self._last_trained or not self._last_ran:
            self._last_trained = self._last_ran = signs
            return
        if was_saving and not self.is_saving:
            # Collectives within a save say nothing of its end.
            self.trained, self._last_trained = 0, signs
        self.has_stepped |= self._has_risen(STEPS, self._last_trained, signs)
        if self._has_trained(self._last_trained, signs):
            self.trained, self._last_trained = self.trained + 1, signs
        if self._has_risen(WORK, self._last_ran, signs):
            self.ran, self._last_ran = self.ran + 1, signs

    def _has_trained(self, before: Signs, now: Signs) -> bool:
        if now.barriers > before.barriers or any(self._has_risen(count, before, now) for count in (COLLECTIVES, STEPS)):
            return True
        talkative = (rank for rank, count in before.printed.items() if rank is not None and count >= TALKATIVE_LINES)
        has_printed = now.printed != before.printed and all(now.printed[r] > before.printed[r] for r in talkative)
        return has_printed and self._has_risen(WORK, before, now)

    def _has_risen(self, count: Callable[[ProcessSigns], int], earlier: Signs, later: Signs) -> bool:
        """Whether the counts of enough ranks have risen. A rank that has stopped answering has not gone on."""
        before, now = _by_rank(count, earlier), _by_rank(count, later)
        ranks = [rank for rank in {*before, *now} if before[rank] or now[rank]]
        return bool(ranks) and self._enough(now[rank] > before[rank] for rank in ranks)


def _by_rank(count: Callable[[ProcessSigns], int], signs: Signs) -> Counter[str]:
    counts: Counter[str] = Counter()
    for process in signs.processes:
        counts[process.rank] += count(process)
    return counts
