"""Samples a job's processes on this host, for its controller and for `profile`."""

from __future__ import annotations

import linecache
import os
import random
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, Sequence

from raybootstrap.core import codec
from raybootstrap.core.jobs.ranks import RANK_VARIABLE
from raybootstrap.core.jobs.records import HostTrouble
from raybootstrap.core.progress import usage
from raybootstrap.core.progress.samples import HostSample, ProcessSample
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.facts import troubles
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.stacks.job_pids import JobPids
from raybootstrap.onhost.stacks.process_watch import ProcessWatch
from raybootstrap.onhost.stacks.stack_reader import BRIEF_SECONDS
from raybootstrap.onhost.store import health_files, job_files, node_state
from raybootstrap.onhost.system import limits, processes, timeouts

LONGEST_SECONDS = 600
# A kill by the kernel is told of for so many samples after it, since the job may take a while to notice.
OOM_SAMPLES = 4


class JobSampler:
    def __init__(self, node: NodeRecord, job: str, ray_id: str | None = None) -> None:
        self._node, self._job, self._pids = node, job, JobPids(job, ray_id)
        # The name under which its stack servers listen.
        self._listed_as = job if ray_id is None else ""
        self._watches: dict[int, ProcessWatch] = {}
        self._sampling = threading.Lock()
        self._oom_kills = deque([limits.oom_kills()], maxlen=OOM_SAMPLES)
        # These are over as soon as the process that has them dies, so they are noted while it lives.
        self._passing_troubles: list[HostTrouble] = []

    def sample(self, seconds: float, interval: float, most_stacks: int = 0) -> HostSample:
        """Looks at each process about once an interval. Its counters are those since the last sample."""
        with self._sampling:
            start, watches = time.monotonic(), self._refresh()
            # One that has answered before may only be holding the GIL.
            pythons = [watch for watch in watches if watch.brief or watch.look()]
            watching = [partial(_watch, watch, start + seconds, interval) for watch in pythons]
            timeouts.in_parallel(watching, seconds + 2 * BRIEF_SECONDS)
            time.sleep(max(0, start + seconds - time.monotonic()))
            self._oom_kills.append(limits.oom_kills())
            pids = [watch.process.pid for watch in watches if watch.brief]
            host = self._node["name"]
            self._passing_troubles = [*troubles.of_shm(host), *troubles.of_limits(host, pids)]
            return self._finish(watches, start, most_stacks)

    def start_counting(self) -> None:
        timeouts.in_parallel([watch.start_counting for watch in self._refresh()], 2 * BRIEF_SECONDS)

    def troubles(self) -> list[HostTrouble]:
        host, folder = self._node["name"], job_files.staged(self._node, self._job).folder
        found = [*troubles.of_storage(host, [folder, self._node["temp_dir"]]), *self._passing_troubles]
        return found + [troubles.of_memory_killer(host)] * (limits.oom_kills() > self._oom_kills[0])

    def _refresh(self) -> list[ProcessWatch]:
        self._watches = {
            process.pid: self._watches.get(process.pid) or ProcessWatch(process, self._listed_as, self._node["name"])
            for process in self._pids.refresh()
            if not processes.is_filter(process)
        }
        return list(self._watches.values())

    def _finish(self, watches: Sequence[ProcessWatch], start: float, most_stacks: int) -> HostSample:
        now, throttled = time.monotonic(), self._throttled_gpus()
        counted_at = [watch.collectives_at for watch in watches if watch.collectives_at]
        activities, samples = [], []
        for watch in watches:
            ago = now - watch.collectives_at if watch.collectives_at else None
            activity, sample = watch.finish(most_stacks)
            activities.append(activity)
            if sample and watch.brief:
                if not sample.collectives and (usage.is_busy([activity], now - start) or usage.has_written([activity])):
                    ago = now - start
                throttling = throttled.get(_gpu_of(watch.brief["env"]), "")
                samples.append(replace(sample, advanced_ago=ago, throttling=throttling))
        linecache.clearcache()
        return HostSample(
            seconds=now - start,
            processes=self._with_ranks(samples),
            collectives_ago=now - max(counted_at) if counted_at else None,
            is_busy=usage.is_busy(activities, now - start),
            has_written=usage.has_written(activities) if os.path.exists("/proc/self/io") else None,
        )

    def _with_ranks(self, samples: list[ProcessSample]) -> list[ProcessSample]:
        """Under `--launcher node` with no launcher of the user's own, the host's one Python is its rank."""
        if len(samples) != 1 or samples[0].rank is not None:
            return samples
        rank = processes.variable(self._watches[samples[0].pid].process, RANK_VARIABLE)
        return [replace(samples[0], rank=int(rank), group="hosts")] if rank and rank.isdigit() else samples

    def _throttled_gpus(self) -> dict[str, str]:
        """Maps each name that a mask may have for such a GPU to the reason."""
        state = health_files.latest(self._node)
        events = (
            {event["subject"]: event for event in state["open"] if event["code"] == "gpu-throttled"} if state else {}
        )
        settings = node_state.service_settings(self._node) if events else None
        gpus = [gpu for gpu in settings.watched["gpus"] if gpu["uuid"] in events] if settings else []
        return {name: events[gpu["uuid"]]["message"] for gpu in gpus for name in (gpu["uuid"], str(gpu["index"]))}


def _watch(watch: ProcessWatch, deadline: float, interval: float) -> None:
    # Uneven gaps keep the looks from falling in step with the program's own loop.
    while (pause := random.uniform(0.5, 1.5) * interval) < deadline - time.monotonic():
        time.sleep(pause)
        watch.look(interval)


def _gpu_of(env: dict[str, str]) -> str:
    mask, local = env.get("CUDA_VISIBLE_DEVICES", "").split(","), env.get("LOCAL_RANK", "")
    if len(mask) == 1:
        return mask[0] or local
    return mask[int(local)] if local.isdigit() and int(local) < len(mask) else ""


@operation(LONGEST_SECONDS + 60, is_long=True)
def profile(
    session: Session,
    *,
    job: str,
    seconds: float,
    parts: int,
    interval: float,
    most_stacks: int,
    ray_id: str | None = None,
) -> list[Any]:
    """Returns an encoded HostSample for each of so many equal parts of the time."""
    sampler = JobSampler(node_state.require(session), job, ray_id)
    sampler.start_counting()
    return [codec.encode(sampler.sample(seconds / parts, interval, most_stacks)) for _ in range(parts)]
