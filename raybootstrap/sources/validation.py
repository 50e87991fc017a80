"""Validates plain data as an inventory, and puts pydantic's errors in the user's terms."""

import copy
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.model.inventory_file import InventoryFile, RaySettings, SshSettings
from raybootstrap.sources.mistakes import KeyPath, Mistakes, suggestion

OTHER_WORDS = {
    "nodes": "hosts",
    "workers": "hosts",
    "username": "user",
    "login": "user",
    "ip": "host",
    "address": "host",
    "hostname": "host",
    "identity_file": "key",
    "bastion": "jump",
    "proxy_jump": "jump",
    "environment": "env",
    "nic": "interface",
    "subnet": "network",
}
EXPECTED = {
    "int": ("a whole number", "Write digits only."),
    "bool": ("true or false", "Write one of the two."),
    "string": ("a single value", 'Write one after the colon; "" is the empty text.'),
    "list": ("a list", "Start each item with `- `."),
    "tuple": ("a list", "Start each item with `- `."),
    "dict": ("`key: value` lines", "Indent them under this key."),
    "model": ("`key: value` lines", "Indent them under this key."),
}
# Stands in for an entry that is wrong, so that the later ones keep their positions.
UNREADABLE_HOST = "unreadable-entry-"


def validate(data: dict[str, Any], mistakes: Mistakes) -> InventoryFile:
    """Notes each mistake and returns what is left without it, so that further mistakes can be found."""
    while True:
        try:
            return InventoryFile.model_validate(data)
        except ValidationError as problem:
            errors = problem.errors()
        data = copy.deepcopy(data)
        for details in errors:
            path = tuple(part for part in details["loc"] if part != "[key]")
            mistakes.add(path, *explain(details, path))
        for details in errors:
            _remove(data, details["loc"])


def _remove(data: dict[str, Any], path: KeyPath) -> None:
    if path[0] == "hosts" and len(path) > 1 and isinstance(data.get("hosts"), list):
        entry = data["hosts"][path[1]]
        readable = isinstance(entry, dict) and isinstance(entry.get("host"), str)
        data["hosts"][path[1]] = {"host": entry["host"] if readable else f"{UNREADABLE_HOST}{path[1]}"}
    else:
        data.pop(str(path[0]), None)


def explain(details: ErrorDetails, path: KeyPath) -> tuple[str, str]:
    kind, given = details["type"], details["input"]
    if kind == "extra_forbidden":
        return "there is no such key", _nearest_key(path)
    if kind == "missing":
        return "this key is missing", f"Add `{path[-1]}:`."
    if isinstance(invalid := details.get("ctx", {}).get("error"), InvalidValue):
        return invalid.problem, invalid.remedy
    shown = {list: "a list", dict: "`key: value` lines", type(None): "nothing"}.get(type(given), repr(given)[:80])
    if expected := EXPECTED.get(kind.partition("_")[0]):
        return f"expected {expected[0]}, found {shown}", expected[1]
    return f"{shown} is not allowed", details["msg"].replace("Input should", "It must") + "."


def _nearest_key(path: KeyPath) -> str:
    section: Any = InventoryFile
    for part in path[:-1]:
        if isinstance(part, str):
            annotation = section.model_fields[part].annotation
            section = next(iter(get_args(annotation)), annotation)
    key, keys = str(path[-1]), list(section.model_fields)
    if OTHER_WORDS.get(key) in keys:
        return f"Did you mean `{OTHER_WORDS[key]}`?"
    for place, model in (("under `ssh:`", SshSettings), ("under `ray:`", RaySettings), ("at the top", InventoryFile)):
        if key in model.model_fields:
            return f"Move it {place}."
    return suggestion(key, keys) or f"The keys here are: {', '.join(keys)}."
