"""Formats the results of `push`, `fetch --list` and `clean`."""

import time
from collections.abc import Iterator
from typing import get_args

from rich.console import RenderableType

from raybootstrap.core.compare import grouped
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.stored import Kind
from raybootstrap.model.transfers import CleanResult, FilesResult, PushResult, StoringHost
from raybootstrap.render import words
from raybootstrap.render.words import counted, plain, size, success


def push_view(result: PushResult) -> Iterator[RenderableType]:
    amount = f"{counted(result.files, 'file')}, {size(result.bytes)}"
    text = f"{result.destination} is on {fold(host.name for host in result.hosts)}: {amount}."
    text += "" if any(host.moved for host in result.hosts) else " Nothing had to be sent."
    if result.exit_status:
        yield plain(f"Only a part arrived. {amount} did." if result.files else "No file arrived.")
    else:
        yield success(text)


def files_view(result: FilesResult) -> Iterator[RenderableType]:
    """Lists a job's files as plain lines, since a table with very many rows takes minutes to lay out."""
    width = max((len(file.host) for file in result.files), default=0)
    lines = []
    for file in result.files:
        modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.modified))
        lines.append(f"{size(file.bytes):>9}  {modified}  {file.host:{width}}  {file.origin:7}  {file.name}")
    yield plain("\n".join([*lines, f"{counted(len(result.files), 'file')}, {size(result.bytes)}"]))


def stored_view(result: CleanResult) -> Iterator[RenderableType]:
    """Shows what each host stores and what `clean` would delete, before it deletes anything."""
    kinds = [kind for kind in get_args(Kind) if any(item.kind == kind for host in result.hosts for item in host.items)]

    def row(host: StoringHost) -> list[str]:
        sizes = [size(sum(item.bytes for item in host.items if item.kind == kind)) for kind in kinds]
        return [
            fold([host.name, *host.shared_with]),
            *sizes,
            size(sum(item.bytes for item in host.items if not item.kept_for)),
        ]

    yield words.table(["Host", *(kind.capitalize() for kind in kinds), "Can go"], map(row, result.hosts))
    holders: dict[str, list[str]] = {}
    for host in result.hosts:
        for item in (item for item in host.items if not item.kept_for):
            holders.setdefault(item.path, []).append(host.name)
    for hosts, paths in grouped({path: fold(names) for path, names in holders.items()}).items():
        yield plain(f"\nTo delete under ~/.raybootstrap on {hosts}:", "bold")
        yield from (plain(f"  {path}") for path in paths)


def clean_view(result: CleanResult) -> Iterator[RenderableType]:
    items = [item for host in result.hosts for item in host.items]
    if any(item.deleted for item in items):
        yield success(f"Freed {size(sum(item.bytes for item in items if item.deleted))}.")
    elif all(item.kept_for for item in items):
        has_kept = any(finding.code == "outputs-kept" for finding in result.findings)
        yield f"Nothing {'else ' * has_kept}is old enough to go. --older-than sets the age."
    else:
        yield "Nothing was deleted. Pass --yes to delete those."
