"""What a job's controller and its process supervisors say to each other, through each host's executor.

Both ends run the job's own copy of the code, so these can change freely.
"""

from __future__ import annotations

from typing import Literal, NoReturn, TypedDict, Union


class Role(TypedDict):
    """Which of a job's processes is meant."""

    # As in the log: rank, driver, or a helper's name.
    source: str
    rank: int | None
    is_users: bool
    # The attempt lasts until all of these have ended.
    awaited: bool


class Spawn(TypedDict):
    """Controller to supervisor. With `prepare`, the process starts once mpiexec asks for that rank."""

    do: Literal["spawn", "prepare"]
    role: Role
    argv: list[str]
    # Whether argv names one of our own programs.
    is_ours: bool
    # `env` beats the job's variables, and `defaults` yield to them.
    env: dict[str, str]
    defaults: dict[str, str]
    # Defaults whose values are files in the job's private folder.
    private_paths: dict[str, str]
    # If set, OMP_NUM_THREADS defaults to the host's cores divided by this.
    core_sharers: int | None
    # The executor fills this in.
    cwd: str


class Stop(TypedDict):
    """Controller to supervisor: send SIGTERM to the user's processes."""

    do: Literal["stop"]


Order = Union[Spawn, Stop]


class Line(TypedDict):
    """Supervisor to controller, like all that follow: a process printed this."""

    # A redraw is a line that the next is to replace, as in a progress bar.
    kind: Literal["line", "redraw"]
    role: Role
    text: str


class Note(TypedDict):
    """For the job's log."""

    kind: Literal["note"]
    text: str


class Exit(TypedDict):
    kind: Literal["exit"]
    role: Role
    # Negative for a signal.
    status: int
    out_of_memory: bool


class Launch(TypedDict):
    """mpiexec wants its daemon run on the job's host of this index."""

    kind: Literal["launch"]
    index: int
    command: str


class Quiet(TypedDict):
    """After a stop: none of the user's processes is left."""

    kind: Literal["quiet"]


class Terminated(TypedDict):
    """A scheduler has sent SIGTERM to everything there."""

    kind: Literal["terminated"]


class Closed(TypedDict):
    """From the executor: the supervisor has ended, and nothing of the attempt is left."""

    kind: Literal["closed"]


class Lost(TypedDict):
    """From the controller's own side: the host no longer answers."""

    kind: Literal["lost"]
    reason: str


class Bug(TypedDict):
    """Our own code failed there."""

    kind: Literal["bug"]
    traceback: str


Event = Union[Line, Note, Exit, Launch, Quiet, Terminated, Closed, Lost, Bug]


def unhandled(message: NoReturn) -> NoReturn:
    """Ends a dispatch, so that mypy reports a kind of message that it leaves out."""
    raise ValueError(f"unknown message: {message!r}")
