"""The collective test. One process is one rank; it needs only torch and torchrun's variables.

By hand: torchrun --nproc-per-node 2 collective.py --backend nccl
Every report is one line: the mark, then JSON.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import math
import os
import re
import tempfile
import time
from datetime import timedelta
from typing import Any, Callable, Tuple

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
MARK = "raybootstrap-check "
ELEMENT_BYTES = 4
SMALLEST_BYTES, GROWTH = 4 << 10, 8
# Values stay below this, so that float32 sums over 65,000 ranks are exact in any order.
PERIOD = 251
# Input, output and expected values, with room for the backend's own copies.
BUFFERS = 8
# What one test of a large size costs, with the making and comparing of values.
RUNS_A_TEST = 4
TIMING_SECONDS, MOST_REPEATS = 0.1, 20
NCCL_NEWS = re.compile(
    r"NCCL version|Bootstrap ?: Using|NET/\w+ ?: Using|Using network| via | WARN |provider is"
    r"|Failed to open libibverbs|No device found|NCCL_IB_GID_INDEX set by|ibv_modify_qp failed.*retrying 10/"
)

# Runs the collective once; the tensor that then holds its result; what that should be.
Case = Tuple[Callable[[], object], Any, Any]


def report(event: str, **details: Any) -> None:
    # One write, so that another rank's line can't land inside it.
    os.write(1, (MARK + json.dumps({"event": event, **details}) + "\n").encode())


def enter(phase: str, seconds: float, **details: Any) -> None:
    """The deadline is kept by a thread in C, which works even while Python is stuck."""
    report("phase", phase=phase, seconds=seconds, **details)
    faulthandler.dump_traceback_later(seconds, exit=True)


class Tester:
    def __init__(self, backend: str, init_seconds: float, collective_seconds: float, group: dict[str, Any]) -> None:
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        self.on_gpu, self.collective_seconds = backend == "nccl", collective_seconds
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        # Longer than our own deadlines, so that those are the ones reported.
        dist.init_process_group(backend, timeout=timedelta(seconds=init_seconds + 3600), **group)
        self.saw_wrong_values = False
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def free_bytes(self) -> float:
        if self.on_gpu:
            return float(self.torch.cuda.mem_get_info()[0])
        with open("/proc/meminfo") as file:
            kilobytes = next(int(line.split()[1]) for line in file if line.startswith("MemAvailable"))
        return kilobytes * 1024 / 4 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def largest(self, value: float) -> float:
        """The largest of all ranks' values, so that all take the same decision. Also a barrier."""
        shared = self.torch.tensor([value], dtype=self.torch.float64, device=self.device)
        self.dist.all_reduce(shared, op=self.dist.ReduceOp.MAX)
        return float(shared.item())

    def pattern(self, count: int, seed: int) -> Any:
        """Differs by position and by seed, so that misplaced data is caught too."""
        cycle = ((self.torch.arange(PERIOD, device=self.device) * 7 + seed * 13) % PERIOD).float()
        return cycle.repeat(count // PERIOD + 1)[:count]

    def summed(self, count: int) -> Any:
        cycle = self.torch.stack([self.pattern(PERIOD, rank) for rank in range(self.size)]).sum(0)
        return cycle.repeat(count // PERIOD + 1)[:count]

    def all_reduce(self, count: int) -> Case:
        data = self.pattern(count, self.rank)
        return lambda: self.dist.all_reduce(data), data, self.summed(count)

    def all_gather(self, count: int) -> Case:
        part = count // self.size
        mine, output = self.pattern(part, self.rank), self.pattern(count, 0).fill_(-1)
        expected = self.torch.cat([self.pattern(part, rank) for rank in range(self.size)])
        gather = getattr(self.dist, "all_gather_single", None) or self.dist.all_gather_into_tensor
        return lambda: gather(output, mine), output, expected

    def reduce_scatter(self, count: int) -> Case:
        mine, output = self.pattern(count, self.rank), self.pattern(count // self.size, 0).fill_(-1)
        scatter = getattr(self.dist, "reduce_scatter_single", None) or self.dist.reduce_scatter_tensor
        return lambda: scatter(output, mine), output, self.summed(count).chunk(self.size)[self.rank]

    def broadcast(self, count: int) -> Case:
        data = self.pattern(count, self.rank)
        return lambda: self.dist.broadcast(data, 0), data, self.pattern(count, 0)

    def all_to_all(self, count: int) -> Case:
        part, peers = count // self.size, range(self.size)
        mine = self.torch.cat([self.pattern(part, self.rank * 3 + peer) for peer in peers])
        expected = self.torch.cat([self.pattern(part, peer * 3 + self.rank) for peer in peers])
        output = self.pattern(count, 0).fill_(-1)
        return lambda: self.dist.all_to_all_single(output, mine), output, expected

    def timed(self, run: Callable[[], object], repeats: int) -> float:
        """Seconds for one run, on the slowest rank."""
        self.largest(0)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if self.on_gpu:
            self.torch.cuda.synchronize()
        return self.largest((time.perf_counter() - start) / repeats)

    def test(self, collective: str, size: int) -> float:
        count = math.ceil(size / ELEMENT_BYTES / self.size) * self.size
        run, output, expected = getattr(self, collective)(count)
        # The first run is compared, and warms up; the later ones are timed.
        first = self.timed(run, 1)
        if self.on_gpu:
            # NCCL has connected by now, so the deadline for connecting no longer applies.
            faulthandler.dump_traceback_later(self.collective_seconds, exit=True)
        wrong = int((output != expected).sum())
        if wrong:
            self.saw_wrong_values = True
            report("wrong", collective=collective, bytes=count * ELEMENT_BYTES, values=wrong)
        seconds = self.timed(run, max(1, min(MOST_REPEATS, int(TIMING_SECONDS / first))))
        if self.rank == 0:
            report("result", collective=collective, bytes=count * ELEMENT_BYTES, seconds=seconds)
        return seconds


def sweep(tester: Tester, options: argparse.Namespace) -> int:
    """Climbs through the sizes while memory and the time budget allow. Returns the largest all-reduce's size."""
    # NCCL connects an algorithm when it first chooses it, which may be at any collective and size. gloo does not.
    is_lazy = options.backend == "nccl"
    deadline = max(options.init_timeout, options.collective_timeout) if is_lazy else options.collective_timeout
    tested: set[str] = set()
    connecting_seconds = 0.0

    def test(collective: str, size: int) -> float:
        nonlocal connecting_seconds
        connects = is_lazy and collective == "all_to_all" and collective not in tested
        tested.add(collective)
        enter(f"{collective} of {size} bytes", deadline, collective=collective, bytes=size, connects=connects)
        began = time.monotonic()
        seconds = tester.test(collective, size)
        if is_lazy:
            connecting_seconds += max(0, time.monotonic() - began - RUNS_A_TEST * seconds - TIMING_SECONDS)
        return seconds

    room = -tester.largest(-tester.free_bytes()) / BUFFERS
    start, size = time.monotonic(), min(options.min_bytes, options.max_bytes)
    collectives = list(options.collectives)
    if options.proof_bytes and "all_reduce" not in collectives:
        collectives.insert(0, "all_reduce")
    while True:
        seconds = sum(test(collective, size) for collective in collectives)
        following = min(size * GROWTH, options.max_bytes)
        # From the timed runs alone: a first run, in which NCCL may connect, says nothing of the next size.
        spent = time.monotonic() - start - connecting_seconds
        forecast = tester.largest(spent + RUNS_A_TEST * seconds * following / size)
        if following == size or tester.largest(tester.saw_wrong_values):
            break
        if following > room or forecast > options.budget:
            report("limited", by="memory" if following > room else "the time budget", bytes=size)
            break
        size = following
    # By the same steps, so that each size's time warns of the next one's.
    while size < options.proof_bytes and not tester.largest(tester.saw_wrong_values):
        size = min(size * GROWTH, options.proof_bytes)
        test("all_reduce", size)
    return size if "all_reduce" in collectives else 0


def log_nccl_to(path: str) -> None:
    # Without BOOTSTRAP, NCCL 2.24 and later hide the line that names the interface.
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,BOOTSTRAP,ENV,NET,P2P,SHM", NCCL_DEBUG_FILE=path)


def nccl_news(log: str) -> list[str]:
    lines = [line.strip() for line in log.splitlines() if NCCL_NEWS.search(line)]
    # Channel lines come by the hundred; one for each transport is enough.
    return list({line.rpartition(" via ")[2]: line for line in lines}.values())[:200]


def count_connections(log: str) -> int:
    """Counts the lines that NCCL writes as it sets up a channel to a peer, or finishes an algorithm's channels."""
    return log.count(" via ") + log.count(" Connected ")


def parse_options(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--min-bytes", type=int, default=SMALLEST_BYTES)
    parser.add_argument("--max-bytes", type=int, default=1 << 30)
    parser.add_argument("--proof-bytes", type=int, default=0, help="all-reduce climbs this far whatever the limits")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--import-timeout", type=float, default=300)
    parser.add_argument("--init-timeout", type=float, default=300)
    parser.add_argument("--collective-timeout", type=float, default=120)
    return parser.parse_args(words)


def import_torch(seconds: float) -> None:
    enter("import", seconds)
    import torch.distributed  # noqa: F401

    faulthandler.cancel_dump_traceback_later()


def run(options: argparse.Namespace, group: dict[str, Any]) -> None:
    """`group` has arguments of init_process_group, where the ranks are not those of the environment."""
    enter("initialisation", options.init_timeout)
    tester = Tester(options.backend, options.init_timeout, options.collective_timeout, group)
    # NCCL connects at the first collective.
    tester.largest(0)
    largest = sweep(tester, options)
    enter("shutdown", options.collective_timeout)
    tester.largest(0)
    # In torch 2.4, gloo's group waits for its threads with the GIL held, and often deadlocks. Our exit closes it.
    if tester.on_gpu:
        tester.dist.destroy_process_group()
    report("done", backend=options.backend, world_size=tester.size, bytes=largest)


def main() -> None:
    options = parse_options()
    with tempfile.NamedTemporaryFile("r", errors="replace", prefix="nccl-") as log:
        log_nccl_to(log.name)
        try:
            import_torch(options.import_timeout)
            run(options, {})
        finally:
            report("nccl-log", lines=nccl_news(log.read()))
    # gloo's threads sometimes abort an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    main()
