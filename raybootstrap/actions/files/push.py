"""`push`: a file or folder to every host. It crosses this machine's link once."""

import os
import posixpath
from dataclasses import replace
from functools import partial
from pathlib import Path

from raybootstrap.actions import running
from raybootstrap.actions.files import push_check, transfers
from raybootstrap.actions.lifecycle import plan
from raybootstrap.core.file_entries import in_words
from raybootstrap.core.findings import Failure, Finding, bad_usage, error, merged, warning
from raybootstrap.model.events import Emit, Progress
from raybootstrap.model.transfers import PushedHost, PushResult
from raybootstrap.onhost.transfer import operations, sharing, trees
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import Report
from raybootstrap.transport.fleet import Fleet


def push(fleet: Fleet, path: Path, destination: str, emit: Emit, yes: bool = False) -> PushResult:
    if not (path.is_file() or path.is_dir()) or not destination:
        raise bad_usage(f"{path} is not a file or a folder." if destination else "DEST is empty.", "Check the path.")
    fleet.connect_early()
    tree, folder, shown = _as_tree(fleet, path, destination)
    addresses, findings = _addresses(fleet, emit)
    first, *later = sorted(addresses, key=lambda name: name != fleet.inventory.head)
    only = tree.entries[0].name if tree.paths and tree.entries else None
    findings += push_check.check(fleet, [first, *later], tree, folder, only, yes, emit)
    fleet.speed_up(first, tree.size)
    mode = path.stat().st_mode if path.is_dir() else 0
    groups, unreached = sharing.groups(fleet, dict.fromkeys([first, *later], folder)) if later else ([[first]], [])
    if not any(first in group for group in groups):
        # All files pass through it.
        raise Failure(*(replace(finding, message=f"Nothing was sent. {finding.message}") for finding in unreached))
    others = [group[0] for group in groups if first not in group]
    for host in others:
        emit(Progress(host, "copying"))
    unread: set[str] = set()
    send = partial(transfers.upload_to, fleet, first, folder, tree, path.name or str(path), emit, mode, unread.add)
    try:
        report, rest = transfers.upload_to_all(
            fleet, first, others, addresses, folder, send, partial(_show_arrival, emit, tree), mode
        )
    except Failure:
        for host in others:
            emit(Progress(host, "not copied", False))
        raise
    for host in rest.failures:
        emit(Progress(host, "not copied", False))
    reports = {first: report, **rest.values}
    hosts = [
        PushedHost(name=host, moved=reports[group[0]]["moved"] if host == group[0] else 0)
        for group in groups
        if group[0] in reports
        for host in group
    ]
    failed_here = [(name, why) for name, why in report["failed"] if name in unread]
    findings += transfers.of_names_left([], tree.skipped, [*tree.failed, *failed_here])
    if failed_there := [(name, why) for name, why in report["failed"] if name not in unread]:
        findings.append(_not_written(first, folder, failed_there, bool(others)))
    return PushResult(
        destination=shown,
        files=report["files"],
        bytes=report["bytes"],
        hosts=tuple(sorted(hosts, key=lambda host: fleet.inventory.names.index(host.name))),
        findings=merged([*findings, *unreached, *rest.findings]),
    )


def _show_arrival(emit: Emit, tree: Tree, host: str, of_first: Report) -> None:
    if tree.failed or of_first["failed"]:
        emit(Progress(host, "partly copied" if of_first["files"] else "not copied", False))
    else:
        emit(Progress(host, "copied", True))


def _not_written(host: str, folder: str, failed: list[tuple[str, str]], passes_on: bool) -> Finding:
    consequence = ", so it could not pass them on to the other hosts" if passes_on else ""
    message = f"It could not write these in {folder or '~'}{consequence}:{in_words(failed)}"
    remedy = f"Fix that on {host} and push again, or push to another folder. What has arrived is not sent twice."
    return error("transfer-failed", [host], message, remedy)


def _as_tree(fleet: Fleet, path: Path, destination: str) -> tuple[Tree, str, str]:
    """With the folder that gets it, and the path that it will have."""
    goes_inside = destination.endswith("/") or posixpath.basename(destination) in (".", "..", "~")
    if goes_inside or (path.is_file() and fleet.ask_head(operations.is_folder, path=destination)):
        destination = posixpath.join(destination, Path(os.path.abspath(path)).name)
    if path.is_dir():
        return trees.scan(path, keeps_links=False), destination, destination
    folder, name = posixpath.split(destination)
    entry = trees.entry_of(name, str(path), path.stat())
    return Tree("", [entry] if entry else [], [], [], {name: str(path)}), folder, destination


def _addresses(fleet: Fleet, emit: Emit) -> tuple[dict[str, str], list[Finding]]:
    """On the cluster's network, or on the one that `up` would choose."""
    if len(fleet.hosts) == 1:
        return dict.fromkeys(fleet.hosts, ""), []
    try:
        addresses = {member.name: member.address for member in running.members(fleet)}
    except Failure:
        planned = plan.plan(fleet, emit)
        if not planned.plan:
            raise Failure(*(finding for finding in planned.findings if finding.severity == "error")) from None
        addresses = {host.name: host.address for host in planned.plan.hosts}
    absent = [name for name in fleet.hosts if name not in addresses]
    message, remedy = "It is not in the cluster, and got nothing.", "Run `raybootstrap up`, and push again."
    return addresses, [warning("host-not-joined", absent, message, remedy)] * bool(absent)
