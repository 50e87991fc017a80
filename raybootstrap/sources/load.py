"""From a file's path to an inventory."""

from pathlib import Path

from raybootstrap.model.inventory import Inventory
from raybootstrap.sources import text_file, yaml_tree
from raybootstrap.sources.mistakes import Mistakes
from raybootstrap.sources.resolve import resolve
from raybootstrap.sources.validation import validate


def load_inventory(path: Path) -> Inventory:
    mistakes = Mistakes(str(path))
    try:
        text = text_file.read(path)
    except ValueError as problem:
        raise mistakes.fatal(0, str(problem)) from None
    data = yaml_tree.load(text, mistakes) or {}
    if not isinstance(data, dict):
        raise mistakes.fatal(1, "an inventory is `key: value` lines", "Begin it with `hosts:`.")
    return resolve(validate(data, mistakes), path, mistakes)
