"""Directs the check's ranks on this host, through files. It works even where Ray has lost the host."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

from raybootstrap.onhost import collective
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Json, Session
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_record, read_text, write_record


def folder_of(node: Json, job: str) -> Path:
    return job_files.private_dir(node, job) / "trials"


def take_charge(session: Session, job: str) -> None:
    """The ranks end when this session does, so that no GPU is held for nobody."""
    write_record(_folder(session, job) / "director", processes.identity(os.getpid()))


def meeting_place(session: Session, job: str, name: str, is_local: bool) -> str:
    """Where the ranks of one trial find each other."""
    if is_local:
        return f"file://{_folder(session, job)}/{name}.store"
    node = node_state.require(session)
    claim = master_port.claim(node)
    session.claims["port"] = claim.lock
    return f"tcp://{node['address']}:{claim.port}"


def begin(session: Session, job: str, orders: dict[str, Json]) -> None:
    for local, order in orders.items():
        write_record(_folder(session, job) / f"{local}.order", order)


def follow(session: Session, job: str, number: int | None, ranks: list[int], seconds: float) -> list[Json]:
    """Returns early once all have ended. With no `number`, a rank has ended when it has imported torch."""
    folder, deadline = _folder(session, job), time.monotonic() + seconds
    ends = [folder / (f"{local}.ready" if number is None else f"{number}-{local}.status") for local in ranks]
    while not all(path.exists() for path in ends) and time.monotonic() < deadline:
        time.sleep(0.03)
    return [_look(folder, f"{number}-{local}", local, end) for local, end in zip(ranks, ends)]


def abort(session: Session, job: str, ranks: list[int]) -> None:
    for local in ranks:
        for process in _family(_folder(session, job), local)[1:]:
            processes.send(process, signal.SIGKILL)


def finish(session: Session, job: str, status: int) -> None:
    write_record(_folder(session, job) / "end", {"status": status})


def _folder(session: Session, job: str) -> Path:
    return folder_of(node_state.require(session), job)


def _family(folder: Path, local: int) -> list[processes.Process]:
    rank = processes.recognise(read_record(folder / f"{local}.rank"))
    return [rank, *processes.descendants([rank.pid])] if rank else []


def _look(folder: Path, stem: str, local: int, end: Path) -> Json:
    ended, identity = read_record(end), read_record(folder / f"{local}.rank")
    family = [] if ended is not None else _family(folder, local)
    return {
        "status": None if ended is None else ended.get("status", 0),
        "lines": read_text(folder / f"{stem}.out").splitlines()[-2000:],
        "nccl_lines": collective.nccl_news(read_text(folder / f"{stem}.nccl")),
        "is_gone": bool(identity) and not processes.recognise(identity),
        "stopped_pid": next((process.pid for process in family if processes.is_stopped(process)), None),
    }
