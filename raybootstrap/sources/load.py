"""From a file's path to an inventory."""

from pathlib import Path

from raybootstrap.model.inventory import Inventory
from raybootstrap.model.inventory_file import InventoryFile
from raybootstrap.sources import text_file
from raybootstrap.sources.formats import recognise
from raybootstrap.sources.mistakes import Mistakes
from raybootstrap.sources.resolve import cluster_name, resolve, resolve_on_aws
from raybootstrap.sources.validation import validate


def load_inventory(path: Path, group: str | None = None, advise: bool = False) -> Inventory:
    """With `advise`, AWS is also asked whether its instances are set up well."""
    written, mistakes = read_file(path, group)
    if aws := written.ec2 or written.hyperpod:
        mistakes.raise_any()
        from raybootstrap.sources.aws.discover import discover

        return resolve_on_aws(written, *discover(aws, advise), path.absolute().parent, mistakes)
    return resolve(written, path.absolute().parent, mistakes)


def read_file(path: Path, group: str | None) -> tuple[InventoryFile, Mistakes]:
    mistakes = Mistakes(str(path))
    data = recognise.read(text_file.read_or_refuse(path, mistakes), group, path.parent, mistakes)
    if isinstance(data.get("hosts"), list):
        mistakes.limit_hosts(len(data["hosts"]), ("hosts",))
    if len(sources := [key for key in ("hosts", "ec2", "hyperpod") if data.get(key)]) > 1:
        mistakes.add((sources[1],), f"`{sources[0]}` already says which hosts to use", "Keep one of the two.")
    written = validate(data, mistakes)
    # Two groups of one file are two clusters.
    name = written.name or cluster_name(f"{path.stem}-{group}" if group not in (None, "all") else path.stem)
    return written.model_copy(update={"name": name}), mistakes
