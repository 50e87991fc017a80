"""Turns an inventory as written into hosts with all their settings."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybootstrap.core.findings import Finding
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.model.containers import Image
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.inventory_file import HostEntry, ImageSettings, InventoryFile
from raybootstrap.onhost.transfer import trees
from raybootstrap.sources import addresses
from raybootstrap.sources.mistakes import KeyPath, Mistakes, suggestion
from raybootstrap.sources.validation import UNREADABLE_HOST

MOST_VARIABLES = 2_000_000
IMAGE_FILES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".sif")
SHARED_KEYS = {"python", "setup", "enter", "gpus", "interface"}


def cluster_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")[:63] or "cluster"


def resolve(written: InventoryFile, folder: Path, mistakes: Mistakes) -> Inventory:
    """Turns the inventory as written into its hosts and settings. `folder` is where relative paths start."""
    return _assemble(written, _named_apart(list(_hosts(written, folder, mistakes)), mistakes), folder, mistakes)


def resolve_on_aws(
    written: InventoryFile, found: list[dict[str, Any]], findings: list[Finding], folder: Path, mistakes: Mistakes
) -> Inventory:
    settings = _settings(written, HostEntry(host=""), folder)
    inventory = _assemble(written, [Host(**settings, **host) for host in found], folder, mistakes)
    return inventory.model_copy(update={"findings": tuple(findings), "is_discovered": True})


def _image(written: ImageSettings, folder: Path) -> Image:
    """A file that is not on this machine is sought on the head."""
    image = Image(**dict(written))
    if not image.name.endswith(IMAGE_FILES):
        return image
    path = os.path.abspath(folder / os.path.expanduser(image.name))
    digest = trees.digest_of_ends(path) if os.access(path, os.R_OK) and os.path.isfile(path) else None
    return image.model_copy(update={"name": path, "digest": digest})


def _assemble(written: InventoryFile, hosts: list[Host], folder: Path, mistakes: Mistakes) -> Inventory:
    head = _head(written, hosts, mistakes)
    if written.ray.port and written.ray.port == written.ray.dashboard_port:
        mistakes.add(("ray", "dashboard_port"), "it is the same as ray.port", "Give each its own port.")
    runtime = written.runtime
    if runtime and any(host.python for host in hosts):
        mistakes.add(("runtime",), "`python` already says which environment to use", "Keep one of the two.")
    if runtime and runtime.wheelhouse:
        runtime = runtime.model_copy(update={"wheelhouse": str(folder / os.path.expanduser(runtime.wheelhouse))})
    if written.image and any(host.enter for host in hosts):
        mistakes.add(("image",), "`enter` already says which container to use", "Keep one of the two.")
    mistakes.raise_any()
    if not hosts:
        raise mistakes.fatal(("hosts",), "no hosts are listed", "List them, like `hosts: [gpu01, gpu02]`.")
    assert written.name
    return Inventory(
        name=written.name,
        hosts=tuple(hosts),
        head=head,
        networks=written.network,
        encrypt=written.encrypt,
        ray=written.ray,
        runtime=runtime,
        image=_image(written.image, folder) if written.image else None,
        ignore=written.ignore,
        notify=written.notify,
        head_may_move=not written.head,
    )


def _hosts(written: InventoryFile, folder: Path, mistakes: Mistakes) -> Iterator[tuple[KeyPath, Host]]:
    """Counts them all first, so that too many are refused at once."""
    parsed, count, variables = [], 0, 0
    for index, entry in enumerate(written.hosts):
        try:
            found = addresses.parse(entry.host)
            _check_entry(entry, found)
        except InvalidValue as invalid:
            mistakes.add(("hosts", index), invalid.problem, invalid.remedy)
            continue
        mistakes.limit_hosts(count := count + len(found), ("hosts", index))
        variables += len(found) * (len(written.env) + len(entry.env))
        if variables > MOST_VARIABLES:
            text = f"the hosts have over {MOST_VARIABLES:,} variables in all"
            raise mistakes.fatal(("env",), text, "Move them to a file on the hosts, and read that in `setup`.")
        parsed.append((index, entry, found))
    for index, entry, found in parsed:
        settings = _settings(written, entry, folder)
        for address in found:
            from_address = {key: value for key, value in address._asdict().items() if value}
            yield ("hosts", index), Host(**(settings | from_address), name=entry.name or address.hostname)


def _settings(written: InventoryFile, entry: HostEntry, folder: Path) -> dict[str, Any]:
    settings = dict(written.ssh) | {key: getattr(written, key) for key in SHARED_KEYS}
    settings |= {key: value for key, value in entry if key in settings and value is not None}
    for key in ("key", "config"):
        if settings[key] and not settings[key].startswith("~"):
            settings[key] = str(folder / settings[key])
    return settings | {"env": written.env | entry.env, "options": written.ssh.options | entry.options}


def _check_entry(entry: HostEntry, found: list[addresses.Address]) -> None:
    if entry.name and len(found) > 1:
        raise InvalidValue(f"one name can't serve {len(found)} hosts", "Remove `name`.")
    for key in ("user", "port"):
        inline, beside = getattr(found[0], key), getattr(entry, key)
        if inline and beside and inline != beside:
            raise InvalidValue(f"the {key} is given as both {inline} and {beside}", "Keep one.")


def _named_apart(placed: list[tuple[KeyPath, Host]], mistakes: Mistakes) -> list[Host]:
    """Gives each host a name of its own, and reports those that are listed twice.

    One address with several ports is several machines, as behind a NAT.
    """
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
