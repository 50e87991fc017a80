"""Directs a test's ranks on this host, through files. It works even where Ray has lost the host."""

from __future__ import annotations

import os
import shutil
import signal
import time
from pathlib import Path

from raybootstrap.core.nccl_test.trial import RankOutput, rank_output
from raybootstrap.core.records import NodeRecord, ProcessIdentity
from raybootstrap.onhost import collective
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_record, read_text, write_record
from raybootstrap.onhost.trials.letters import Ending, TrialOrder, folder_of

ANSWER_SECONDS = 20


@operation()
def take_charge(session: Session, *, job: str) -> None:
    """The ranks end when this session does, so that no GPU is held for nobody."""
    folder = _folder(session, job)
    if folder.exists():
        shutil.rmtree(folder)
    write_record(folder / "director", processes.identity(os.getpid()), sync=False)


@operation(ANSWER_SECONDS)
def meeting_place(session: Session, *, job: str, name: str, is_local: bool) -> str:
    """Where the ranks of one trial find each other."""
    if is_local:
        return f"file://{_folder(session, job)}/{name}.store"
    node = _node(session)
    claim = master_port.claim(node)
    session.claims["port"] = claim.lock
    return f"tcp://{node['address']}:{claim.port}"


@operation(ANSWER_SECONDS)
def begin(session: Session, *, job: str, orders: list[TrialOrder]) -> None:
    for order in orders:
        write_record(_folder(session, job) / f"{order['local']}.order", order, sync=False)


@operation(ANSWER_SECONDS)
def follow(session: Session, *, job: str, number: int | None, ranks: list[int], seconds: float) -> list[RankOutput]:
    """Returns early once all have ended. With no `number`, a rank has ended when it has imported torch."""
    folder, deadline = _folder(session, job), time.monotonic() + seconds
    ends = [folder / (f"{local}.ready" if number is None else f"{number}-{local}.status") for local in ranks]
    while not all(path.exists() for path in ends) and time.monotonic() < deadline:
        time.sleep(0.03)
    return [_look(folder, f"{number}-{local}", local, end) for local, end in zip(ranks, ends)]


@operation(ANSWER_SECONDS)
def abort(session: Session, *, job: str, ranks: list[int]) -> None:
    folder = _folder(session, job)
    for local in ranks:
        rank = processes.recognise(read_record(folder / f"{local}.rank", ProcessIdentity))
        for process in processes.descendants([rank.pid]) if rank else ():
            processes.send(process, signal.SIGKILL)


@operation(ANSWER_SECONDS)
def finish(session: Session, *, job: str, status: int) -> None:
    write_record(_folder(session, job) / "end", Ending(status=status), sync=False)


def _node(session: Session) -> NodeRecord:
    if node := node_state.find(session):
        return node
    raise Refusal("Ray was stopped there during the test", "Run `raybootstrap up`.", "host-lost")


def _folder(session: Session, job: str) -> Path:
    return folder_of(_node(session), job)


def _look(folder: Path, stem: str, local: int, end: Path) -> RankOutput:
    ending, identity = read_record(end, Ending), read_record(folder / f"{local}.rank", ProcessIdentity)
    lines = read_text(folder / f"{stem}.out").splitlines()[-2000:]
    nccl_lines = collective.nccl_news(read_text(folder / f"{stem}.nccl"))
    output = rank_output(lines, nccl_lines, ending["status"] if ending else None)
    rank = processes.recognise(identity)
    output["is_gone"] = bool(identity) and not rank
    if rank and not ending:
        family = [rank, *processes.descendants([rank.pid])]
        output["stopped_pid"] = next((process.pid for process in family if processes.is_stopped(process)), None)
    return output
