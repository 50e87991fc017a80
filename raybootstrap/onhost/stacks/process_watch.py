"""Looks at one of a job's processes again and again, and adds up what it sees."""

from __future__ import annotations

import functools
import linecache
import os
import time
from collections import Counter
from dataclasses import replace
from typing import Sequence

from raybootstrap.core.diagnosis.job_processes import Frame, frame_of, place_of
from raybootstrap.core.progress import looks
from raybootstrap.core.progress.looks import Thread
from raybootstrap.core.progress.samples import WAITING_FRAME, ProcessSample, Spot
from raybootstrap.core.progress.usage import Activity, Usage
from raybootstrap.onhost.stacks import stack_reader, stack_server
from raybootstrap.onhost.stacks.stack_reader import Brief
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.processes import Process, stat_fields

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
MOST_SPOTS, MOST_FRAMES = 40, 80


class ProcessWatch:
    def __init__(self, process: Process, job: str, host: str) -> None:
        self.process, self._job, self._host = process, job, host
        self._proc, self._thread = f"/proc/{process.pid}", process.pid
        # Its last answer, which is kept for a process that then holds the GIL.
        self.brief: Brief | None = None
        self._program, self._printed = "", 0
        self.collectives_at: float | None = None
        self._collectives = self._collectives_before = 0
        self._usage: dict[int | None, Usage] = {}
        self._frame = functools.lru_cache(maxsize=4096)(self._read_frame)
        self._begin()

    def start_counting(self) -> None:
        """Resets the counters, so that the next sample leaves out all that the process did until now."""
        self.look()
        self.finish(0)

    def look(self, interval: float | None = None) -> bool:
        """Returns whether it answered. An answer that took several intervals counts as so many looks."""
        start = time.monotonic()
        # Read first, since answering takes the GIL from it.
        is_running = stat_fields(f"{self.process.pid}/task/{self._thread}")[:1] == ["R"]
        if not (brief := stack_reader.ask_briefly(self._job, self._host, self.process.pid)):
            return False
        threads = [
            Thread(number, [self._frame(*frame) for frame in frames])
            for number, frames in zip(brief["ids"], brief["threads"])
        ]
        thread = looks.working_thread(threads) if threads else Thread(None, [])
        self._program = self._program or _program_of(self._proc)
        self._thread, self.brief = thread.id or self.process.pid, brief
        if brief["collectives"] > self._collectives:
            self._collectives, self.collectives_at = brief["collectives"], time.monotonic()
        weight = max(1, int((time.monotonic() - start) / interval)) if interval else 1
        self._count(thread.stack, is_running, looks.is_waiting(thread.stack, is_running, brief["uses_gpu"]), weight)
        self._has_handed_over |= thread.has_handed_over or read_text(f"{self._proc}/wchan") == "do_wait"
        self._is_out_of_sight |= looks.is_out_of_sight(thread)
        self._errors.add(tuple(brief["errors"].get(str(thread.id), ())))
        return True

    def finish(self, most_stacks: int) -> tuple[Activity, ProcessSample | None]:
        """Returns what it did since the last call. The sample is None if it never answered."""
        counts, process = self._counts, self._used(None)
        activity = Activity(self.process.pid, self.process.parent, process)
        sample = None
        if brief := self.brief:
            # Some of mpi4py's calls keep the GIL while they wait.
            waits_unseen = not counts["looks"] and (brief["uses_mpi"] or self._is_exiting())
            thread = self._used(self._thread)
            printed_before, self._printed = self._printed, _bytes_printed(self._proc)
            activity = activity._replace(
                thread=thread,
                # With no answer at all, one call has held the GIL throughout.
                stands_still=len(self._places) <= 1,
                only_waits=waits_unseen or 0 < counts["waiting"] == counts["looks"],
                has_handed_over=self._has_handed_over,
                uses_gpu=brief["uses_gpu"],
                has_printed_unseen=self._is_out_of_sight and self._printed != printed_before,
                has_trained=bool(self._collectives),
            )
            rank = brief["env"].get("RANK", "")
            sample = ProcessSample(
                self.process.pid,
                int(rank) if rank.isdigit() else None,
                f"{brief['env'].get('MASTER_ADDR')}:{brief['env'].get('MASTER_PORT')}",
                looks=counts["looks"],
                waiting=counts["waiting"],
                asleep=counts["asleep"],
                spinning=counts["spinning"],
                running=counts["running"],
                cpu_seconds=thread.cpu_seconds,
                collectives=self._collectives,
                new_collectives=self._collectives - self._collectives_before,
                spots=[replace(spot, looks=count) for spot, count in self._spots.most_common(MOST_SPOTS)],
                error=list(self._errors.pop()) if len(self._errors) == 1 else [],
                stacks=self._commonest_stacks(most_stacks),
            )
        self._begin()
        return activity, sample

    def _is_exiting(self) -> bool:
        """Whether its Python has ended while the process lives on, as in MPI_Finalize, which polls for the others."""
        caught = read_text(f"{self._proc}/status").partition("SigCgt:")[2].split()[:1]
        has_handler = bool(caught) and int(caught[0], 16) >> (stack_server.SIGNAL - 1) & 1
        # Starting another program also takes away the stack server's handler.
        return not has_handler and self._program == _program_of(self._proc)

    def _begin(self) -> None:
        self._counts: Counter[str] = Counter()
        self._spots: Counter[Spot] = Counter()
        self._stacks: Counter[tuple[tuple[Frame, ...], bool]] = Counter()
        self._places: set[tuple[tuple[str, int], ...]] = set()
        self._errors: set[tuple[str, ...]] = set()
        self._is_out_of_sight = False
        self._has_handed_over, self.collectives_at, self._collectives_before = False, None, self._collectives

    def _count(self, stack: Sequence[Frame], is_running: bool, is_waiting: bool, weight: int) -> None:
        self._counts["looks"] += weight
        self._counts["waiting"] += weight * is_waiting
        self._counts["spinning"] += weight * (is_waiting and is_running)
        self._places.add(place_of(tuple(stack)))
        self._stacks[tuple(stack), is_waiting] += weight
        if not is_waiting:
            self._counts["running" if is_running else "asleep"] += weight
        if not is_waiting and stack:
            line = next((frame for frame in stack if frame.is_users), stack[0])
            inside = "" if line is stack[0] else f"{stack[0].function} of {stack[0].file}"
            self._spots[Spot(line.file, line.line, line.function, line.text, inside)] += weight

    def _commonest_stacks(self, most: int) -> dict[str, int]:
        """Only the user's frames have their lines, so that a library's function is one box of a flame graph."""
        stacks: Counter[str] = Counter()
        for (stack, is_waiting), count in self._stacks.items() if most else ():
            names = [str(frame) if frame.is_users else f"{frame.function} ({frame.file})" for frame in reversed(stack)]
            stacks["\n".join([*names[:MOST_FRAMES], *[WAITING_FRAME] * is_waiting])] += count
        return dict(stacks.most_common(most))

    def _used(self, thread: int | None) -> Usage:
        task = f"{self.process.pid}/task/{thread}" if thread else self.process.pid
        stat, io = stat_fields(task), read_text(f"/proc/{task}/io").split()
        if not stat:
            return Usage()
        counts = dict(zip(io[::2], map(int, io[1::2])))
        # A thread's file has its whole process's ended children too.
        ticks, faults = (stat[11:13], stat[7:8]) if thread else (stat[11:15], stat[7:9])
        now = Usage(
            sum(map(int, ticks)) / TICKS_A_SECOND,
            sum(map(int, faults)),
            counts.get("rchar:", 0) + counts.get("read_bytes:", 0),
            counts.get("wchar:", 0),
        )
        used, self._usage[thread] = now.since(self._usage.get(thread)), now
        return used

    def _read_frame(self, file: str, line: int | None, function: str) -> Frame:
        text = linecache.getline(os.path.join(self._proc, "cwd", file), line or 0)
        return frame_of(file, line or 0, function, text.strip()[:200])


def _bytes_printed(proc: str) -> int:
    """Ray gives each worker files for its output. The offsets are read, since a file's own disk may hang."""
    offsets = (read_text(f"{proc}/fdinfo/{number}").split()[1:2] for number in (1, 2))
    return sum(int(offset[0]) for offset in offsets if offset)


def _program_of(proc: str) -> str:
    try:
        return os.readlink(f"{proc}/exe")
    except OSError:
        return ""
