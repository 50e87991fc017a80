"""What the hosts report of a job's processes, and what a diagnosis makes of it."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Tuple, TypedDict

from raybootstrap.core.findings import Finding, RankFinding
from raybootstrap.core.wording import some_of

MOST_FRAMES = 8
# File, line and function.
RawFrame = Tuple[str, int, str]


class Look(TypedDict):
    """One reading of a process."""

    # The main thread first; in each, the innermost frame first.
    threads: list[list[RawFrame]]
    # witness, py-spy or signal. None for a fork, such as a data loader, which is not read.
    via: str | None
    uses_torch: bool
    # The last entry of torch's flight recorder, as torch has it.
    collective: dict[str, Any] | None


class ProcessReport(TypedDict):
    pid: int
    parent: int
    name: str
    # Only the variables that say which rank it is.
    env: dict[str, str]
    stopped: bool
    kernel_wait: str
    looks: list[Look]
    # The text of each frame's line, by file:line.
    source: dict[str, str]


class FrameRecord(TypedDict):
    file: str
    line: int
    function: str
    is_users: bool
    text: str


class StackGroup(TypedDict):
    """Processes that are in the same place. `model.results.Stack` has the same fields."""

    who: str
    count: int
    ranks: list[int]
    hosts: list[str]
    frames: list[FrameRecord]
    moving: bool
    last_collective: str | None
    read_by: str | None


class Diagnosis(NamedTuple):
    findings: list[Finding]
    stacks: list[StackGroup]

    def as_json(self) -> dict[str, Any]:
        return {"findings": [finding.model_dump() for finding in self.findings], "stacks": self.stacks}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Diagnosis:
        findings = [
            (RankFinding if "ranks" in finding else Finding).model_validate(finding) for finding in fields["findings"]
        ]
        return cls(findings, fields["stacks"])


def stack_lines(stack: StackGroup) -> Iterator[str]:
    hosts = stack["hosts"]
    where = "" if stack["count"] == 1 else f" on {some_of(hosts, 4)}"
    yield f"{stack['who']}{where}:" + (" (moving)" if stack["moving"] else "")
    for index, frame in enumerate(stack["frames"]):
        if index < MOST_FRAMES or frame["is_users"]:
            text = f"    {frame['text']}" if frame["is_users"] and frame["text"] else ""
            yield f"  {frame['file']}:{frame['line']} in {frame['function']}{text}"
    if not stack["frames"]:
        yield "  no Python stack"
    if stack["last_collective"]:
        yield f"  last collective, by torch's flight recorder: {stack['last_collective']}"


def log_text(diagnosis: Diagnosis) -> str:
    lines = [line for stack in diagnosis.stacks for line in stack_lines(stack)]
    return "\n".join([*lines, *map(str, diagnosis.findings)])
