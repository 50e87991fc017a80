"""Ansible's YAML syntax."""

from typing import Any

from raybootstrap.sources.formats.ansible import AnsibleInventory
from raybootstrap.sources.mistakes import KeyPath, Mistakes, suggestion

SECTIONS = ("hosts", "vars", "children")


def is_one(data: dict[str, Any]) -> bool:
    lists_hosts = any(isinstance(body, dict) and ("hosts" in body or "children" in body) for body in data.values())
    return lists_hosts and not isinstance(data.get("hosts"), list | str)


def has_groups(data: dict[str, Any]) -> bool:
    return all(body is None or isinstance(body, dict) for body in data.values())


def read(data: dict[str, Any], inventory: AnsibleInventory) -> AnsibleInventory:
    for name, body in data.items():
        _read_group(inventory, name, body, (name,))
    return inventory


def _read_group(inventory: AnsibleInventory, name: str, body: Any, path: KeyPath) -> None:
    group, mistakes = inventory.group(name), inventory.mistakes
    for section, content in _mapping(body, path, mistakes).items():
        here = (*path, section)
        if section not in SECTIONS:
            mistakes.add(here, "there is no such key", suggestion(section, SECTIONS) or "Use hosts, vars or children.")
            continue
        content = {content: None} if isinstance(content, str) and section != "vars" else content
        for key, value in _mapping(content, here, mistakes).items():
            if section == "vars":
                group.variables[key] = value
            elif section == "hosts":
                inventory.add_hosts(name, key, _mapping(value, (*here, key), mistakes), mistakes.line_of((*here, key)))
            else:
                group.children.append(key)
                _read_group(inventory, key, value, (*here, key))


def _mapping(value: Any, path: KeyPath, mistakes: Mistakes) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        mistakes.add(path, "Ansible wants `name:` lines here", "End each name with a colon, and put no dash before it.")
    return value if isinstance(value, dict) else {}
