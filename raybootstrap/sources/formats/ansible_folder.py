"""A folder of Ansible inventories, which together are one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybootstrap.sources import text_file, yaml_tree
from raybootstrap.sources.formats import ansible_ini, ansible_yaml
from raybootstrap.sources.formats.ansible import AnsibleInventory
from raybootstrap.sources.mistakes import Mistakes

PASSED_OVER = (".pyc", ".pyo", ".swp", ".bak", "~", ".rpm", ".md", ".txt", ".rst", ".orig", ".cfg", ".retry")
NOT_INVENTORIES = ("group_vars", "host_vars", "vars_plugins")
MOST_FILES = 1000


def read(folder: Path, group: str | None, mistakes: Mistakes) -> dict[str, Any]:
    inventory = AnsibleInventory(mistakes)
    for count, file in enumerate(_files(folder)):
        if count == MOST_FILES:
            raise Mistakes(str(folder)).fatal(0, f"it has over {MOST_FILES:,} files", "Check the path.")
        mistakes.file = str(file)
        text = text_file.read_or_refuse(file, mistakes)
        if text.startswith("#!"):
            raise mistakes.fatal(1, "it is a script, and those are never run", "Save `ansible-inventory --list -y`.")
        if file.suffix in (".yml", ".yaml", ".json") or text.startswith(("---", "all:")):
            data = yaml_tree.load(text, mistakes) or {}
            if not isinstance(data, dict) or (data and not ansible_yaml.has_groups(data)):
                raise mistakes.fatal(1, "it lists no groups of Ansible's", "Name one inventory file instead.")
            ansible_yaml.read(data, inventory)
        else:
            ansible_ini.read(text, inventory)
        mistakes.raise_any()
    mistakes.file, mistakes.shows_lines = str(folder), False
    return inventory.as_ours(group, folder)


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.endswith(PASSED_OVER) or path.name in NOT_INVENTORIES:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _files(path)
