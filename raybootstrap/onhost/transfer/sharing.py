"""Finds out which hosts share a folder: each leaves a mark in it, and looks for the others'."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping

from raybootstrap.core.findings import Finding
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.transfer.operations import in_home


def groups(hosts: Hosts, folders: Mapping[str, str]) -> tuple[list[list[str]], list[Finding]]:
    """Each host with those that share its folder, in the order given, and why any could not be asked."""
    names, nonce = list(folders), os.urandom(6).hex()
    marks = {host: f".raybootstrap-{nonce}-{index}" for index, host in enumerate(names)}
    left = hosts.each(names, lambda host: hosts.call(host, leave_mark, folder=folders[host], mark=marks[host]))
    try:
        seen = hosts.each(
            left.values, lambda host: hosts.call(host, first_mark, place=left.values[host], marks=[*marks.values()])
        )
    finally:
        hosts.each(left.values, lambda host: hosts.call(host, remove_mark, place=left.values[host], mark=marks[host]))
    by_mark: dict[str, list[str]] = {}
    for host, mark in seen.values.items():
        by_mark.setdefault(mark or marks[host], []).append(host)
    return list(by_mark.values()), [*left.findings, *seen.findings]


@operation()
def leave_mark(session: Session, *, folder: str, mark: str) -> str:
    """In the nearest folder that exists, since a script may take the folder itself for a sign."""
    path = in_home(folder)
    place = next(one for one in (path, *path.parents) if one.is_dir())
    try:
        (place / mark).touch(0o600)
    except OSError as error:
        # The user can fix the folder, and has never heard of the mark.
        raise OSError(error.errno, error.strerror, str(place)) from None
    return str(place)


@operation()
def first_mark(session: Session, *, place: str, marks: list[str]) -> str | None:
    return next((mark for mark in marks if Path(place, mark).exists()), None)


@operation()
def remove_mark(session: Session, *, place: str, mark: str) -> None:
    Path(place, mark).unlink(missing_ok=True)
