"""Ansible's groups and variables, whichever syntax they came in."""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from raybootstrap.sources import addresses, text_file, yaml_tree
from raybootstrap.sources.formats import ssh_options
from raybootstrap.sources.mistakes import Mistakes, suggestion

Variables = dict[str, Any]
# Where both spellings are set, Ansible takes the later one here.
OUR_KEYS = {
    "ansible_host": "host",
    "ansible_ssh_host": "host",
    "ansible_user": "user",
    "ansible_ssh_user": "user",
    "ansible_port": "port",
    "ansible_ssh_port": "port",
    "ansible_private_key_file": "key",
    "ansible_ssh_private_key_file": "key",
}


@dataclass
class Group:
    hosts: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    variables: Variables = field(default_factory=dict)


class AnsibleInventory:
    def __init__(self, mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self._groups = {"all": Group()}
        self._hosts: dict[str, tuple[int, Variables]] = {}
        self._mentions = 0

    def group(self, name: str) -> Group:
        return self._groups.setdefault(name, Group())

    def add_hosts(self, group: str, pattern: str, variables: Variables, line: int) -> None:
        """A host in several groups is one host."""
        try:
            found = addresses.parse(pattern, colon_is_port=True)
        except ValueError as problem:
            self.mistakes.add(line, str(problem))
            return
        for address in found:
            inline = {"ansible_user": address.user, "ansible_port": address.port and str(address.port)}
            known = self._hosts.setdefault(address.hostname, (line, {}))[1]
            own = {key: value for key, value in inline.items() if value} | variables
            if any(key in OUR_KEYS and known.get(key, value) != value for key, value in own.items()):
                text = f"{address.hostname} is listed twice with different settings; the first is on line"
                self.mistakes.add(line, f"{text} {self._hosts[address.hostname][0]}", "Give each machine its own name.")
            known.update(own)
            self.group(group).hosts.append(address.hostname)
        self._mentions += len(found)
        self.mistakes.limit_hosts(max(len(self._hosts), self._mentions // 16), line)

    def as_ours(self, wanted: str | None, folder: Path) -> dict[str, Any]:
        if wanted and wanted not in self._groups:
            remedy = suggestion(wanted, self._groups) or f"Its groups are: {', '.join(self._groups)}."
            raise self.mistakes.fatal(0, f"there is no group {wanted!r}", remedy)
        depths = self._depths()
        members = {name: self._members(name) for name in self._groups}
        chosen = [host for host in self._hosts if host in members[wanted or "all"]]
        self.mistakes.raise_any()
        inherited: dict[str, Variables] = {host: {} for host in chosen}
        order = sorted(self._groups, key=lambda name: (depths[name], _priority(self._groups[name]), name))
        layers = [(name, self._groups[name].variables) for name in order]
        for name, variables in layers + [(name, _beside(folder, "group_vars", name)) for name in order]:
            for host in members[name] & inherited.keys() if variables else ():
                inherited[host].update(variables)
        has_host_vars = (folder / "host_vars").is_dir()
        entries = []
        for host in chosen:
            line, own = self._hosts[host]
            variables = inherited[host] | own | (_beside(folder, "host_vars", host) if has_host_vars else {})
            entries.append((line, self._entry(host, variables, line)))
        return self.mistakes.listed(entries)

    def _members(self, group: str) -> set[str]:
        if group == "all":
            return set(self._hosts)
        names, seen = [group], {group}
        for name in names:
            names += [child for child in self._groups[name].children if child not in seen]
            seen.update(self._groups[name].children)
        return {host for name in names for host in self._groups[name].hosts}

    def _depths(self) -> dict[str, int]:
        parents: dict[str, list[str]] = {name: ["all"] * (name != "all") for name in self._groups}
        for name, group in self._groups.items():
            for child in group.children:
                parents[child].append(name)
        depths: dict[str, int] = {}
        try:
            for name in TopologicalSorter(parents).static_order():
                depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
        except CycleError as cycle:
            text = f"these groups contain each other: {', '.join(dict.fromkeys(cycle.args[1]))}"
            raise self.mistakes.fatal(0, text, "Take one out of the other's children.") from None
        return depths

    def _entry(self, name: str, variables: Variables, line: int) -> dict[str, Any]:
        for key in (key for key in variables if key not in OUR_KEYS and key.lower() in OUR_KEYS):
            self.mistakes.add(line, f"{name} gets `{key}`, which Ansible would pass over", f"Write `{key.lower()}`.")
        entry = {"host": name} | {ours: variables[key] for key, ours in OUR_KEYS.items() if variables.get(key)}
        options = " ".join(str(variables.get(f"ansible_ssh_{kind}_args") or "") for kind in ("common", "extra"))
        if options.strip() and (jump := ssh_options.jump_of_options(options, line, self.mistakes)):
            entry["jump"] = jump
        connection = variables.get("ansible_connection") or "ssh"
        if connection == "local":
            entry = {"host": "localhost"}
        elif not any(kind in str(connection) for kind in ("ssh", "smart", "paramiko")):
            self.mistakes.add(line, f"{name} is reached by {connection}, not SSH", "Choose other hosts with --group.")
        for key, value in list(entry.items()):
            if "{{" in str(value):
                self.mistakes.add(line, f"the {key} of {name} is a Jinja template", "Write the value out.")
                entry[key] = name if key == "host" else None
        return entry if entry["host"] == name else {**entry, "name": name}


def _priority(group: Group) -> int:
    priority = str(group.variables.get("ansible_group_priority"))
    return int(priority) if priority.isdecimal() else 1


def _beside(folder: Path, kind: str, name: str) -> Variables:
    """From group_vars/ or host_vars/. A vault's text is not a mapping, and is passed over."""
    place = folder / kind / name
    files = (
        sorted(place.iterdir()) if place.is_dir() else [Path(f"{place}{end}") for end in ("", ".yml", ".yaml", ".json")]
    )
    variables: Variables = {}
    for file in (
        file for file in files if file.is_file() and file.suffix in ("", ".yml", ".yaml", ".json", place.suffix)
    ):
        mistakes = Mistakes(str(file))
        content = yaml_tree.load(text_file.read_or_refuse(file, mistakes), mistakes)
        variables |= content if isinstance(content, dict) else {}
    return variables
