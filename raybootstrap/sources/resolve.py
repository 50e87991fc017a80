"""Turns an inventory as written into hosts with all their settings."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from raybootstrap.model.host_ranges import MOST_HOSTS, fold
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.inventory_file import HostEntry, InventoryFile
from raybootstrap.sources import addresses
from raybootstrap.sources.mistakes import KeyPath, Mistakes, suggestion
from raybootstrap.sources.validation import UNREADABLE_HOST

SHARED_KEYS = {"python", "setup", "gpus", "interface"}


def resolve(written: InventoryFile, path: Path, mistakes: Mistakes) -> Inventory:
    placed = list(_hosts(written, path, mistakes))
    hosts = _named_apart(placed, mistakes)
    head = _head(written, hosts, mistakes)
    if written.ray.port and written.ray.port == written.ray.dashboard_port:
        mistakes.add(("ray", "dashboard_port"), "it is the same as ray.port", "Give each its own port.")
    mistakes.raise_any()
    if not hosts:
        raise mistakes.fatal(("hosts",), "no hosts are listed", "List them, like `hosts: [gpu01, gpu02]`.")
    name = written.name or re.sub(r"[^A-Za-z0-9_.-]+", "-", path.stem).strip("_.-")[:63] or "cluster"
    return Inventory(name=name, hosts=tuple(hosts), head=head, networks=written.network, ray=written.ray)


def _hosts(written: InventoryFile, path: Path, mistakes: Mistakes) -> Iterator[tuple[KeyPath, Host]]:
    shared = written.ssh.model_dump() | written.model_dump(include=SHARED_KEYS)
    count = 0
    for index, entry in enumerate(written.hosts):
        where: KeyPath = ("hosts", index)
        try:
            found = addresses.parse(entry.host)
            _check_entry(entry, found)
        except ValueError as problem:
            mistakes.add(where, str(problem))
            continue
        if (count := count + len(found)) > MOST_HOSTS:
            raise mistakes.fatal(where, f"this makes more than {MOST_HOSTS:,} hosts", "Check the ranges.")
        settings = shared | entry.model_dump(exclude={"host", "name"}, exclude_none=True)
        settings["env"] = written.env | entry.env
        if settings["key"] and not settings["key"].startswith("~"):
            settings["key"] = str(path.absolute().parent / settings["key"])
        for address in found:
            own = {key: value for key, value in address._asdict().items() if value}
            yield where, Host(**(settings | own), name=entry.name or address.hostname)


def _check_entry(entry: HostEntry, found: list[addresses.Address]) -> None:
    if entry.name and len(found) > 1:
        raise ValueError(f"one name can't serve {len(found)} hosts. Remove `name`.")
    for key in ("user", "port"):
        inline, beside = getattr(found[0], key), getattr(entry, key)
        if inline and beside and inline != beside:
            raise ValueError(f"the {key} is given as both {inline} and {beside}. Keep one.")


def _named_apart(placed: list[tuple[KeyPath, Host]], mistakes: Mistakes) -> list[Host]:
    """One address with several ports is several machines, as behind a NAT."""
    uses = Counter(host.name for _, host in placed)
    first_seen: dict[object, KeyPath] = {}
    repeats: dict[tuple[KeyPath, KeyPath], list[str]] = {}
    hosts = []
    for where, host in placed:
        name = f"{host.name}:{host.port}" if uses[host.name] > 1 and host.port not in (None, 22) else host.name
        keys = (name.lower(), (host.hostname.lower(), host.port or 22, host.jump))
        if earlier := next((first_seen[key] for key in keys if key in first_seen), None):
            repeats.setdefault((where, earlier), []).append(host.name)
            continue
        first_seen.update(dict.fromkeys(keys, where))
        hosts.append(host if name == host.name else host.model_copy(update={"name": name}))
    for (where, earlier), names in repeats.items():
        text = f"{fold(names)} is listed twice; the first is on line {mistakes.line_of(earlier)}"
        mistakes.add(where, text, "List each host once.")
    return hosts


def _head(written: InventoryFile, hosts: list[Host], mistakes: Mistakes) -> str:
    if not written.head or not hosts:
        return hosts[0].name if hosts else ""
    wanted = written.head.rpartition("@")[2].lower()
    for host in hosts:
        if wanted in (host.name.lower(), host.hostname.lower(), f"{host.hostname.lower()}:{host.port}"):
            return host.name
    names = [host.name for host in hosts]
    if not any(name.startswith(UNREADABLE_HOST) for name in names):
        remedy = suggestion(written.head, names[:1000]) or "Add it to the hosts, or name one of them."
        mistakes.add(("head",), f"{written.head!r} is not among the hosts", remedy)
    return ""
