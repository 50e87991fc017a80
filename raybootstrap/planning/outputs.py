"""How the files of a job's hosts become one tree."""

import posixpath
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.checkpoints.samples import Place
from raybootstrap.core.file_entries import Entry, with_ending


class Output(NamedTuple):
    # The name that it gets here. The entry has the one that the job gave it.
    name: str
    entry: Entry
    # The host that sends it, and the path there if it is a copy.
    host: str
    copy: str | None = None
    # What a snapshot says that it holds.
    sha256: str = ""
    is_shipped: bool = False


class Share(NamedTuple):
    """What is taken from one host."""

    entries: list[Entry]
    # Those that get another name here.
    renamed: dict[str, str]


def to_compare(listings: Mapping[str, Sequence[Entry]]) -> dict[str, list[str]]:
    """By host, the files that another host may have the same."""
    if len(listings) < 2:
        return {}
    counts = Counter((one.name, one.size) for own in listings.values() for one in own if one.kind == "file")
    return {
        host: [one.name for one in own if one.kind == "file" and counts[one.name, one.size] > 1]
        for host, own in listings.items()
    }


def merge(
    listings: Mapping[str, Sequence[Entry]], digests: Mapping[str, Mapping[str, str]], first: Collection[Place] = ()
) -> dict[str, Share]:
    """A name goes to its file in `first`, or else to the first host's. What differs ends in its host's name."""
    if len(listings) < 2:
        return {host: Share(list(own), {}) for host, own in listings.items()}
    listed = {one.name for own in listings.values() for one in own}
    # By name, each version that is taken, with the name that it gets.
    versions: dict[str, dict[tuple[str, str], str]] = {}
    shares = {host: Share([], {}) for host in listings}
    in_order = [(host, entry) for host, own in listings.items() for entry in own]
    if first:
        in_order.sort(key=lambda pair: pair[1].kind != "folder" and (pair[0], pair[1].name) not in first)
    for host, entry in in_order:
        share, (folder, last) = shares[host], posixpath.split(entry.name)
        name = posixpath.join(share.renamed.get(folder, folder), last)
        content = entry.target if entry.kind != "file" else digests.get(host, {}).get(entry.name) or f"@{host}"
        known = versions.setdefault(name, {})
        if (entry.kind, content) not in known:
            share.entries.append(entry)
            known[entry.kind, content] = _free_name(name, host, listed) if known else name
        if known[entry.kind, content] != entry.name:
            share.renamed[entry.name] = known[entry.kind, content]
    return shares


def _free_name(name: str, host: str, listed: set[str]) -> str:
    name = with_ending(name, f".{host}")
    while name in listed:
        name = with_ending(name, f".{host}")
    listed.add(name)
    return name
