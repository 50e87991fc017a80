"""Directs a test's ranks on this host, through files. It works even where Ray has lost the host."""

from __future__ import annotations

import os
import shutil
import signal
import time

from raybootstrap.core.nccl_test.trial import RankOutput, rank_output
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost import collective
from raybootstrap.onhost.network import master_port
from raybootstrap.onhost.node.lock import LEASE_SECONDS
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.onhost.system.files import read_text
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.trials.trial_files import Director, TrialFiles, TrialOrder, process_of

ANSWER_SECONDS = 20


class _Claims:
    latest: master_port.Claim | None = None


@operation()
def take_charge(session: Session, *, job: str) -> None:
    """Makes the check's ranks end when this session does, so that no GPU is held for nobody.

    Until `finish`, the session also ends if the control machine falls silent.
    """
    files = _files(session, job)
    early = files.early_forker()
    if files.folder.exists() and not early:
        shutil.rmtree(files.folder)
    _direct(files, early.pid if early else None)
    server.end_when_idle(session, LEASE_SECONDS)


def _direct(files: TrialFiles, early_forker: int | None, status: int | None = None) -> None:
    early = processes.identity(early_forker) if early_forker else None
    files.write("director", Director(process=processes.identity(os.getpid()), early_forker=early, status=status))


@operation()
def import_early(session: Session, *, job: str, seconds: float) -> None:
    """Has torch imported for a test that is yet to be submitted, with no variables of its own."""
    node, files = _node(session), _files(session, job)
    _direct(files, None)
    # These are read as torch is loaded. The ranks' own come with each trial.
    env = {"OMP_NUM_THREADS": "1", **job_files.job_defaults(job), **node_state.environment(node)}
    code = code_cache.install(session.sources)
    command = [node["python"], str(code), "trial_forker", str(files.folder), str(seconds)]
    _direct(files, processes.start_detached(command, env, files.folder / "early.log"))


@operation(ANSWER_SECONDS)
def meeting_place(session: Session, *, job: str, name: str, is_local: bool) -> str:
    """Returns where the ranks of one trial find each other."""
    if is_local:
        return f"file://{_files(session, job).folder}/{name}.store"
    node = _node(session)
    claim = master_port.claim(node)
    session.state(_Claims).latest = claim
    return f"tcp://{node['address']}:{claim.port}"


@operation(ANSWER_SECONDS)
def begin(session: Session, *, job: str, orders: list[TrialOrder]) -> None:
    for order in orders:
        _files(session, job).write(f"{order['local']}.order", order)


@operation(ANSWER_SECONDS)
def follow(session: Session, *, job: str, number: int | None, ranks: list[int], seconds: float) -> list[RankOutput]:
    """Returns early once all have ended. With no `number`, a rank has ended when it has imported torch."""
    files, deadline = _files(session, job), time.monotonic() + seconds
    while any(_status(files, number, local) is None for local in ranks) and time.monotonic() < deadline:
        time.sleep(0.03)
    return [_read_output(files, number, local) for local in ranks]


@operation(ANSWER_SECONDS)
def abort(session: Session, *, job: str, ranks: list[int]) -> None:
    files = _files(session, job)
    for local in ranks:
        for process in _of_the_trial(files, local):
            processes.send(process, signal.SIGKILL)


@operation(ANSWER_SECONDS)
def finish(session: Session, *, job: str, status: int) -> None:
    session.idle_limit = None
    files = _files(session, job)
    early = files.early_forker()
    _direct(files, early.pid if early else None, status)


@operation(ANSWER_SECONDS)
def dismiss(session: Session, *, job: str) -> None:
    """Ends what `import_early` began, even in the middle of the import."""
    if early := _files(session, job).early_forker():
        processes.send(early, signal.SIGKILL)


def _node(session: Session) -> NodeRecord:
    if node := node_state.find(session):
        return node
    raise Refusal("Ray was stopped there during the test", "Run `raybootstrap up`.", "host-lost")


def _files(session: Session, job: str) -> TrialFiles:
    return TrialFiles.of_job(_node(session), job)


def _of_the_trial(files: TrialFiles, local: int) -> list[processes.Process]:
    trial = process_of(files.trial(local))
    return [trial, *processes.descendants([trial.pid])] if trial else []


def _status(files: TrialFiles, number: int | None, local: int) -> int | None:
    if number is None:
        rank = files.rank(local)
        return 0 if rank and rank["is_ready"] else None
    trial = files.trial(local)
    return trial["status"] if trial and trial["number"] == number else None


def _read_output(files: TrialFiles, number: int | None, local: int) -> RankOutput:
    # The status is read first, so that the output of a trial that has ended is whole.
    status, record = _status(files, number, local), files.rank(local)
    lines = read_text(files.folder / f"{number}-{local}.out").splitlines()[-2000:]
    nccl_log = read_text(files.folder / f"{number}-{local}.nccl")
    output = rank_output(lines, collective.nccl_news(nccl_log), status)
    output["connections"] = collective.count_connections(nccl_log)
    rank = process_of(record)
    output["is_gone"] = bool(record) and not rank
    if rank and status is None:
        family = [rank, *filter(None, [processes.recognise(files.forker())]), *_of_the_trial(files, local)]
        output["stopped_pid"] = next((process.pid for process in family if processes.is_stopped(process)), None)
    return output
