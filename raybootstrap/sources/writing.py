"""Writes a short, commented inventory."""

import itertools
import re
import secrets
from pathlib import Path
from typing import Any

import yaml

from raybootstrap.core.findings import bad_usage
from raybootstrap.core.host_ranges import fold, split_list
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.inventory_file import InventoryFile, SshSettings
from raybootstrap.sources.load import folder_of, read_file
from raybootstrap.sources.mistakes import Mistakes
from raybootstrap.sources.resolve import cluster_name, resolve

HINTS = {
    "head": "head: {head}  # default: the first host",
    "ssh": "ssh: {{user: ubuntu, key: ~/.ssh/id_ed25519}}  # default: what `ssh HOST` would use",
    "python": "python: /opt/conda/envs/train/bin/python  # default: the one that has Ray",
    "setup": "setup: module load cuda  # shell lines whose environment jobs inherit",
    "gpus": "gpus: 8  # any other count is then an error; 0 for a CPU cluster",
    "network": "network: 10.78.0.0/24  # default: the fastest private one that works",
}
LOOKS_LIKE_A_FILE = re.compile(r".*/.*|.*\.(ya?ml|ini|txt|json|cfg|[ct]sv|xlsx?|toml|conf)")


def write_inventory(sources: list[str], group: str | None, path: Path) -> Inventory:
    inventory = _read(sources, group, path)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(as_text(inventory))
    except FileExistsError:
        raise bad_usage(f"{path} exists, and is left as it is.", "Choose another name with --output.") from None
    return inventory


def as_text(inventory: Inventory) -> str:
    settings = [_settings(host) for host in inventory.hosts]
    shared = {
        key: value for key, value in settings[0].items() if all(of_host.get(key) == value for of_host in settings)
    }
    shared.pop("name", None)
    entries: list[Any] = []
    for unshared, run in itertools.groupby(inventory.hosts, lambda host: _settings(host, without=shared)):
        for pattern in split_list(fold(host.hostname for host in run)):
            entries.append({"host": pattern, **unshared} if unshared else pattern)
    content = {
        "name": inventory.name,
        "hosts": entries,
        "head": inventory.head if inventory.head != inventory.names[0] else None,
        "ssh": {key: shared.pop(key) for key in SshSettings.model_fields if key in shared},
        **shared,
        "network": list(map(str, inventory.networks)),
        "encrypt": inventory.encrypt,
        "runtime": inventory.runtime and inventory.runtime.model_dump(mode="json", exclude_defaults=True),
        "image": inventory.image and inventory.image.model_dump(mode="json", exclude_defaults=True, exclude={"digest"}),
        "ignore": list(inventory.ignore),
        "ray": inventory.ray.model_dump(mode="json", exclude_defaults=True),
    }
    content = {key: value for key, value in content.items() if value not in (None, {}, [])}
    hints = [f"# {hint.format(head=inventory.head)}\n" for key, hint in HINTS.items() if key not in content]
    body = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    return "".join(["# A raybootstrap inventory. Only `hosts` is required.\n", body, "\n", *hints])


def _read(sources: list[str], group: str | None, output: Path) -> Inventory:
    first = Path(sources[0])
    # Hosts know a cluster by its name alone, and every project has an inventory.yaml.
    stem = output.absolute().parent.name if output.stem == "inventory" else output.stem
    name = f"{cluster_name(stem)[:40]}-{secrets.token_hex(3)}"
    if len(sources) == 1 and (
        first.is_file() or (first / "hosts").is_file() or group or LOOKS_LIKE_A_FILE.fullmatch(sources[0])
    ):
        written, mistakes = read_file(first, group)
        if written.ec2 or written.hyperpod:
            raise bad_usage(f"{first} is an inventory already, and finds its hosts on AWS.", "Use it as it is.")
        return resolve(written.model_copy(update={"name": written.name or name}), folder_of(first), mistakes)
    written = InventoryFile.model_validate({"name": name, "hosts": sources})
    return resolve(written, Path.cwd(), Mistakes("the command line"))


def _settings(host: Host, without: dict[str, Any] | None = None) -> dict[str, Any]:
    # A name that only tells ports apart is made again when the file is read.
    is_named = host.name not in (host.hostname, f"{host.hostname}:{host.port}")
    return host.model_dump(
        exclude={"hostname", *(without or ()), *(() if is_named else ["name"])}, exclude_defaults=True
    )
