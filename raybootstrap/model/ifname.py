"""NCCL's rules for NCCL_SOCKET_IFNAME and for its configuration files."""

from collections.abc import Iterable

from raybootstrap.model.facts import HostFacts, Nic

VARIABLE = "NCCL_SOCKET_IFNAME"
MOST_NAMES = 16


def selects(setting: str, name: str) -> bool:
    """Names are prefixes, unless the list begins with `=`. A leading `^` inverts the list."""
    excluding, names = setting.startswith("^"), setting.removeprefix("^")
    exact = names.startswith("=")
    entries = [entry.partition(":")[0] for entry in names.removeprefix("=").split(",") if entry][:MOST_NAMES]
    matched = not entries or any(name == entry if exact else name.startswith(entry) for entry in entries)
    return matched != excluding


def selected(setting: str, nics: Iterable[Nic]) -> list[Nic]:
    """In NCCL's order: it bootstraps on the first, whatever the order of the list."""
    return [nic for nic in nics if nic.up and selects(setting, nic.name)]


def site_settings(facts: HostFacts) -> dict[str, tuple[str, str]]:
    """Each variable that the host already sets, with its value and where that comes from."""
    settings = {name: (value, "the login shell") for name, value in facts.env.items()}
    for path, text in facts.nccl_files.items():
        for line in text.split("\n"):
            name, equals, value = line.partition("=")
            if equals and not name.startswith("#"):
                settings.setdefault(name, (value, path))
    return settings
