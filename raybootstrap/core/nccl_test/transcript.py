"""What the ranks of one trial reported."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raybootstrap.core.jobs import root_cause
from raybootstrap.core.nccl import nccl_log
from raybootstrap.core.nccl_test.trial import GpuSlot, RankOutput
from raybootstrap.model.results import Measurement
from raybootstrap.onhost.collective import MARK

# What faulthandler prints when a deadline passes.
DEADLINE_PASSED = "Timeout ("


def measurement(collective: str, size: int, seconds: float, ranks: int) -> Measurement:
    """By the formulas of nccl-tests, in GB/s."""
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1}.get(collective, (ranks - 1) / ranks)
    algbw = size / seconds / 1e9
    return Measurement(collective=collective, bytes=size, seconds=seconds, algbw=algbw, busbw=algbw * factor)


class Transcript:
    def __init__(
        self, slots: Sequence[GpuSlot], outputs: Sequence[RankOutput], silent_for: float | None = None
    ) -> None:
        """`silent_for` is set if the trial was ended for lack of progress."""
        self.hosts, self.outputs, self.silent_for = [slot.host for slot in slots], outputs, silent_for
        self.events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for rank, output in enumerate(outputs):
            for line in (line for line in output.lines if line.startswith(MARK)):
                # A library's own output may have landed in the middle of a report.
                with contextlib.suppress(ValueError):
                    event = json.loads(line.removeprefix(MARK))
                    self.events[event["event"]].append({**event, "rank": rank, "host": self.hosts[rank]})

    @property
    def finished(self) -> bool:
        return len(self.events["done"]) == len(self.hosts)

    @property
    def passed(self) -> bool:
        return self.finished and not self.events["wrong"]

    @property
    def timed_out(self) -> bool:
        said = (line for output in self.outputs for line in output.lines)
        return self.silent_for is not None or any(line.startswith(DEADLINE_PASSED) for line in said)

    @property
    def results(self) -> list[Measurement]:
        size = len(self.hosts)
        return [measurement(one["collective"], one["bytes"], one["seconds"], size) for one in self.events["result"]]

    def phases(self) -> list[list[dict[str, Any]]]:
        entered: list[list[dict[str, Any]]] = [[] for _ in self.hosts]
        for event in self.events["phase"]:
            entered[event["rank"]].append(event)
        return entered

    def trouble(self) -> dict[str, Any]:
        """The report that names the first collective and size to go wrong, or else the phase."""
        behind = min(self.phases(), key=len)
        wrong = min(self.events["wrong"], key=lambda event: event["bytes"], default=None)
        return wrong or (behind[-1] if behind else {"phase": "import"})

    def nccl_use(self) -> dict[str, nccl_log.NcclUse]:
        logged: dict[str, list[str]] = defaultdict(list)
        for host, output in zip(self.hosts, self.outputs, strict=True):
            logged[host] += output.nccl_lines
        return {host: nccl_log.read(lines) for host, lines in logged.items()}

    def deaths(self) -> list[dict[str, Any]]:
        return [
            root_cause.of_process(
                {"who": {"source": "rank", "rank": rank}, "host": self.hosts[rank], "status": output.status},
                [line for line in output.lines if not line.startswith(MARK)][-20:],
            )
            for rank, output in enumerate(self.outputs)
            if output.status
        ]
