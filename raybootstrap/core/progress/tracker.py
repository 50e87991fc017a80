"""Follows one attempt's samples and output, to tell for how long it has made no progress."""

from __future__ import annotations

import re
import statistics
from collections import deque
from typing import Mapping, Sequence

from raybootstrap.core.progress import counters
from raybootstrap.core.progress.samples import HostSample, ProcessSample

# The rate is that of so many of the latest samples.
RATE_SAMPLES = 3
REMEMBERED_LINES, REMEMBERED_PLACES, MOST_COUNTERS = 1000, 1000, 16
# Of each batch of lines, only the last so many are read, so that a flood of output costs little.
LINES_READ = 8
# A count may have risen this long before the look that saw it.
LOOK_SECONDS = 2
# A number that last rose in this first share of a long attempt counted a warm-up, and not the training.
WARM_UP_SHARE, LONG_SECONDS = 0.1, 300
# The time that logging puts before a line.
CLOCK = re.compile(r"\d\d:\d\d:\d\d([.,]\d+)?|\b1\d{9}\.\d+")


class Tracker:
    """Its times are monotonic. Spans count only the seconds that were sampled, so a pause of ours is no hang."""

    def __init__(self, now: float) -> None:
        self.advanced_at = now
        # An error from before this was one that the job got over.
        self.trained_at = float("-inf")
        # By process group and rank: when it last advanced.
        self._ranks_at: dict[str, dict[int, float]] = {}
        # For how long it has shown no sign of progress, has printed nothing, and has run no collective.
        self.stalled_for = self.silent_for = self.no_collective_for = 0.0
        self.hosts_used: set[str] = set()
        # The most that one rank has run.
        self.collectives = 0
        # The last value of each counter that it has printed, and after how many sampled seconds each last rose.
        self._counters: dict[str, int] = {}
        self._rose_after: dict[str, float] = {}
        self._sampled_for = 0.0
        self._highest: dict[str, int] = {}
        self._has_counted_on = False
        self._rates: deque[tuple[float, float]] = deque(maxlen=RATE_SAMPLES)
        self._lines: dict[int, None] = {}
        self._places: set[tuple[str, int, str, int]] = set()
        self._has_printed = self._has_new_lines = self._had_new_lines = False
        # By host and pid: a process that has an error in hand, and since when.
        self._errors: dict[tuple[str, int], tuple[float, ProcessSample]] = {}

    @property
    def collectives_per_second(self) -> float | None:
        """Of a typical rank. None without a flight recorder."""
        if not self.collectives:
            return None
        return sum(count for count, _ in self._rates) / sum(seconds for _, seconds in self._rates)

    @property
    def reached(self) -> dict[str, int]:
        """How far it has counted. A number that never rose, or a full bar, is the same wherever an attempt ends."""
        worked = self._sampled_for - self.stalled_for
        warm_up = WARM_UP_SHARE * worked if worked > LONG_SECONDS else 0
        risen = {name: self._counters[name] for name, after in self._rose_after.items() if after >= warm_up}
        return {name: count for name, count in risen.items() if not counters.is_full_bar(name, count)}

    def note_output(self, lines: Sequence[str]) -> None:
        """Takes a batch of printed lines. It is empty for a progress bar that was redrawn."""
        self._has_printed = True
        self._has_new_lines |= not lines
        for line in lines[-LINES_READ:]:
            said = hash(CLOCK.sub("", line, count=1))
            self._has_new_lines |= said not in self._lines
            self._lines[said] = None
            if len(self._lines) > REMEMBERED_LINES:
                del self._lines[next(iter(self._lines))]
            for name, count in counters.read(line).items():
                if count > self._counters.get(name, count):
                    self._rose_after[name] = self._sampled_for
                # Two ranks that are stuck at different steps may go on saying so in turn.
                self._has_counted_on |= count > self._highest.get(name, count)
                if name in self._counters or len(self._counters) < MOST_COUNTERS:
                    self._counters[name], self._highest[name] = count, max(count, self._highest.get(name, count))

    def observe(self, samples: Mapping[str, HostSample], seconds: float, now: float, *, is_partial: bool) -> None:
        """`is_partial` is set if some of the job's hosts gave no sample."""
        processes = [process for sample in samples.values() for process in sample.processes]
        agos = [sample.collectives_ago for sample in samples.values() if sample.collectives_ago is not None]
        self._count(processes, seconds)
        self._sampled_for += seconds
        self.hosts_used.update(host for host, sample in samples.items() if sample.processes)
        is_at_work = any(sample.is_busy for sample in samples.values()) or self._has_written(samples, is_partial)
        is_at_work, self._has_counted_on = is_at_work or self._has_counted_on, False
        if agos or is_at_work:
            self._places.clear()
        has_moved = self._has_moved(samples)
        if agos or is_at_work or has_moved:
            self.advanced_at, self.stalled_for = now, 0
        else:
            self.stalled_for += seconds
        if (all_ranks_at := self._all_ranks_advanced_at(processes, now)) is not None:
            self.trained_at = all_ranks_at - LOOK_SECONDS
        elif agos:
            self.trained_at = now - min(agos) - LOOK_SECONDS
        elif is_at_work and not self.collectives:
            self.trained_at = now - seconds - LOOK_SECONDS
        self.no_collective_for = 0 if agos or not self.collectives else self.no_collective_for + seconds
        self.silent_for = 0 if self._has_printed else self.silent_for + seconds
        self._had_new_lines, self._has_printed, self._has_new_lines = self._has_new_lines, False, False
        self._note_errors(samples, now - seconds)

    def excuse(self) -> None:
        """Starts the count of a stall afresh, since the job can't be blamed for the time until now."""
        self.stalled_for = 0

    def error_in_hand(self) -> tuple[str, ProcessSample] | None:
        """Returns the host and the process that first met an error which the job has not got over."""
        fresh = [(since, host, process) for (host, _), (since, process) in self._errors.items()]
        first = min((error for error in fresh if error[0] >= self.trained_at), key=lambda error: error[0], default=None)
        return (first[1], first[2]) if first else None

    def _count(self, processes: Sequence[ProcessSample], seconds: float) -> None:
        new = [process.new_collectives for process in processes if process.collectives]
        self._rates.append((statistics.median(new) if new else 0, seconds))
        self.collectives = max([self.collectives, *(process.collectives for process in processes)])

    def _all_ranks_advanced_at(self, processes: Sequence[ProcessSample], now: float) -> float | None:
        """Returns the latest time since which every rank of a group has advanced.

        After one rank's error the others go on until they next wait for it, which may be a long step later.
        """
        for process in processes:
            if process.rank is not None and process.advanced_ago is not None:
                ranks, at = self._ranks_at.setdefault(process.group, {}), now - process.advanced_ago
                ranks[process.rank] = max(at, ranks.get(process.rank, at))
        return max((min(ranks.values()) for ranks in self._ranks_at.values()), default=None)

    def _has_written(self, samples: Mapping[str, HostSample], is_partial: bool) -> bool:
        written = [sample.has_written for sample in samples.values()]
        if (is_partial or None in written or not written) and self._has_printed:
            return True
        ranks = [process for sample in samples.values() for process in sample.processes if process.rank is not None]
        others_wait = any(rank.waiting == rank.looks for rank in ranks)
        # A rank that keeps the others waiting, and says the same again and again, is in a loop of retries.
        only_repeats = self._has_printed and not self._has_new_lines and not self._had_new_lines
        return True in written and not (others_wait and only_repeats)

    def _has_moved(self, samples: Mapping[str, HostSample]) -> bool:
        """Whether a process stays at a line where it has not been since the job was last at work."""
        places = {
            (host, process.pid, spot.file, spot.line)
            for host, sample in samples.items()
            for process in sample.processes
            for spot in process.spots
            if 2 * spot.looks > process.looks
        }
        is_new = not places <= self._places and len(self._places) < REMEMBERED_PLACES + len(places)
        self._places |= places if is_new else set()
        return is_new

    def _note_errors(self, samples: Mapping[str, HostSample], since: float) -> None:
        errors = {}
        for host, sample in samples.items():
            for process in (process for process in sample.processes if process.error):
                earlier = self._errors.get((host, process.pid))
                is_same = earlier and earlier[1].error[-1] == process.error[-1]
                errors[host, process.pid] = earlier if earlier and is_same else (since, process)
        self._errors = errors
