"""Holds a host's queue pairs. Requests and answers are keyed by path.

These operations run in a child agent, because a driver may hang or crash in any call.
"""

from __future__ import annotations

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Callable, Dict

from raybootstrap.core.rdma_test import LARGE_BYTES, SMALL_BYTES, Address, Answer, Fault, PortSettings, Step
from raybootstrap.onhost.rdma.queue_pairs import Port, QueuePair
from raybootstrap.onhost.rdma.verbs import Library, VerbsError
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.limits import raise_soft_limits
from raybootstrap.onhost.system.refusal import Refusal

LIFETIME_SECONDS = 300
Answers = Dict[str, Answer]


@operation()
def open_ports(session: Session, *, ports: dict[str, PortSettings]) -> Answers:
    # Ends this process even if it hangs after its parent has gone.
    signal.alarm(LIFETIME_SECONDS)
    raise_soft_limits()
    try:
        return session.state(Tester).open(ports)
    except (OSError, AttributeError, VerbsError) as error:
        # The library is missing, lacks a function, or lists no devices.
        raise Refusal(str(error)) from None


@operation()
def advance(session: Session, *, connect: dict[str, Address], write: dict[str, Address]) -> Answers:
    return session.state(Tester).advance(connect, write)


@operation()
def verify(session: Session, *, peers: dict[str, Address]) -> Answers:
    return session.state(Tester).verify(peers)


class Tester:
    def __init__(self) -> None:
        self._library = Library()
        self._queue_pairs: dict[str, QueuePair] = {}

    def open(self, ports: dict[str, PortSettings]) -> Answers:
        paths_by_port: dict[tuple[str, int], list[str]] = {}
        for path, settings in ports.items():
            paths_by_port.setdefault((settings["device"], settings["port"]), []).append(path)
        devices = self._library.devices()
        return _side_by_side([partial(self._open, devices, ports[paths[0]], paths) for paths in paths_by_port.values()])

    def advance(self, connect: dict[str, Address], write: dict[str, Address]) -> Answers:
        """Connects some paths, and writes over others, whose ends are both connected."""
        tasks = [partial(self._connect, path, peer) for path, peer in connect.items()]
        tasks += [partial(self._write, path, peer) for path, peer in write.items()]
        return _side_by_side(tasks)

    def verify(self, peers: dict[str, Address]) -> Answers:
        return {path: _attempt("verify", partial(self._queue_pairs[path].verify, peer)) for path, peer in peers.items()}

    def _open(self, devices: dict[str, int], settings: PortSettings, paths: list[str]) -> Answers:
        try:
            if settings["device"] not in devices:
                raise VerbsError("libibverbs does not list the device, so it may lack the provider for it")
            port = Port(self._library, devices[settings["device"]], settings)
            self._queue_pairs.update({path: QueuePair(port) for path in paths})
        except VerbsError as error:
            return dict.fromkeys(paths, _answer_for("open", error))
        return {path: Answer(fault=None, address=self._queue_pairs[path].address) for path in paths}

    def _connect(self, path: str, peer: Address) -> Answers:
        return {path: _attempt("connect", partial(self._queue_pairs[path].connect, peer))}

    def _write(self, path: str, peer: Address) -> Answers:
        write = partial(self._queue_pairs[path].write, peer)
        answer = _attempt("small", partial(write, 0, SMALL_BYTES))
        if not answer["fault"]:
            answer = _attempt("large", partial(write, SMALL_BYTES, LARGE_BYTES))
        return {path: answer}


def _attempt(step: Step, action: Callable[[], None]) -> Answer:
    try:
        action()
    except VerbsError as error:
        return _answer_for(step, error)
    return Answer(fault=None, address=None)


def _answer_for(step: Step, error: VerbsError) -> Answer:
    return Answer(fault=Fault(step=step, text=str(error)), address=None)


def _side_by_side(tasks: list[partial[Answers]]) -> Answers:
    """Runs each task on a thread, so that many paths that time out cost no more than one."""
    with ThreadPoolExecutor(max(1, len(tasks))) as pool:
        futures = [pool.submit(task) for task in tasks]
    return {path: answer for future in futures for path, answer in future.result().items()}
