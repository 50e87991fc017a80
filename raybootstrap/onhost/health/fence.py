"""Keeps Ray from placing drivers' work on cordoned hosts. A check may borrow such a host, to test it."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from raybootstrap.core.health.records import Fenced, Loan
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.health import cordon_store, health_files
from raybootstrap.onhost.network import dial
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.rpc.session import Refusal
from raybootstrap.onhost.system import code_cache, processes, timeouts
from raybootstrap.onhost.system.files import list_dir, make_private_dir, read_record, write_record

SECONDS = 120


def lend(node: NodeRecord, hosts: list[str]) -> None:
    """To this process. An empty list gives them back."""
    loan = Loan(borrower=processes.identity(os.getpid()), hosts=hosts)
    write_record(health_files.folder_of(node) / "loans" / f"{os.getpid()}.json", loan, sync=False)


def apply(node: NodeRecord, code: Path | None = None) -> None:
    """On the head. It asks nothing of Ray unless the hosts have changed."""
    folder = make_private_dir(health_files.folder_of(node))
    with open(folder / "fence.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cordoned, held = _wanted(node), read_record(folder / "fence.json", Fenced)
        before = held["hosts"] if held else []
        wanted = sorted(cordoned - _silent(node, cordoned - set(before)))
        if wanted == before:
            return
        # Until it has succeeded, Ray may hold any of them.
        write_record(folder / "fence.json", Fenced(hosts=["?"]), sync=False)
        command = [node["python"], str(code or code_cache.own_folder()), "fence", *wanted]
        outcome = timeouts.run(command, node_state.environment(node), SECONDS, merged=True)
        if outcome["status"] != 0:
            said = outcome["stdout"].strip().rpartition("\n")[2] or f"it did not answer in {SECONDS} s"
            raise Refusal(f"Ray was not told of the cordons: {said}", "The head goes on trying. See `status`.")
        write_record(folder / "fence.json", Fenced(hosts=wanted), sync=False)


def _silent(node: NodeRecord, hosts: set[str]) -> set[str]:
    """Ray would place no other group while it waits for one of these. They are fenced when they answer."""
    addresses = {one["name"]: one["address"] for one in node_state.members_of_cluster(node) if one["name"] in hosts}
    answers = dial.answering(addresses, node["ports"]["node_manager"]) if addresses else {}
    return {host for host in hosts if not answers.get(host)}


def _wanted(node: NodeRecord) -> set[str]:
    hosts, loans = set(cordon_store.reasons(node["cluster"])), health_files.folder_of(node) / "loans"
    for path in (loans / name for name in list_dir(loans) if not name.startswith(".")):
        loan = read_record(path, Loan)
        if loan and processes.recognise(loan["borrower"]):
            hosts -= set(loan["hosts"])
        else:
            path.unlink(missing_ok=True)
    return hosts
