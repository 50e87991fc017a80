"""Starts a child agent for this host's part of the RDMA test, and passes each step on to it."""

from __future__ import annotations

import sys

from raybootstrap.core.rdma_test import Address, Answer, PortSettings
from raybootstrap.onhost.rdma import tester
from raybootstrap.onhost.rpc.child_agent import ChildAgent
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.refusal import Refusal


class _Test:
    child: ChildAgent | None = None


@operation()
def open_ports(
    session: Session, *, python: str | None, env: dict[str, str], ports: dict[str, PortSettings]
) -> dict[str, Answer]:
    """Opens a queue pair for each path. `python` is the jobs' own, which finds the libibverbs that NCCL will."""
    test = session.state(_Test)
    if test.child:
        test.child.kill()
    test.child = ChildAgent(session, python or sys.executable, {**session.login_env, **env})
    try:
        return test.child.call(tester.open_ports, ports=ports)
    except Refusal:
        test.child.kill()
        raise


@operation()
def advance(session: Session, *, connect: dict[str, Address], write: dict[str, Address]) -> dict[str, Answer]:
    return _child(session).call(tester.advance, connect=connect, write=write)


@operation()
def verify_and_close(session: Session, *, peers: dict[str, Address]) -> dict[str, Answer]:
    child, session.state(_Test).child = _child(session), None
    try:
        return child.call(tester.verify, peers=peers)
    finally:
        child.kill()


def _child(session: Session) -> ChildAgent:
    if not (child := session.state(_Test).child):
        raise Refusal("the connection dropped during the test")
    return child
