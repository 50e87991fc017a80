"""Makes the SSH settings that a host has stored safe to use, since a colleague or the host itself wrote them."""

import re
import socket

from raybootstrap.core.debug import ignoring
from raybootstrap.model import ssh_options
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.inventory_file import JUMP, USER_NAME

ADDRESS = r"[\w:][\w.:-]*"


def made_safe(stored: Host, inventory: Inventory) -> Host | None:
    """Returns a stored host's SSH settings in a safe form, or None if the host is not fit to dial.

    Whatever would run on this machine is taken from the inventory.
    """
    checks = [(ADDRESS, stored.hostname), (USER_NAME, stored.user), (rf"{JUMP}(?:, ?{JUMP})*", stored.jump)]
    if not all(re.fullmatch(pattern, text) for pattern, text in checks if text is not None):
        return None
    runs_here = ["proxy_command", "config", *(["enter", "python"] if _is_this_machine(stored.hostname) else [])]
    head = next(host for host in inventory.hosts if host.name == inventory.head)
    changes: dict[str, object] = {
        key: getattr(head, key)
        for key in runs_here
        if getattr(stored, key) not in {None, *(getattr(host, key) for host in inventory.hosts)}
    }
    changes["options"] = {name: value for name, value in stored.options.items() if _is_harmless(name, value, inventory)}
    return stored.ssh_settings.model_copy(update=changes)


def _is_harmless(name: str, value: str, inventory: Inventory) -> bool:
    """Whether a stored SSH option may be used. ssh writes to a file of known hosts, which could be made a script."""
    is_listed = any(host.options.get(name) == value for host in inventory.hosts)
    return is_listed or (name in ssh_options.ALLOWED and "Known" not in name and value.isprintable())


def _is_this_machine(hostname: str) -> bool:
    with ignoring(OSError, UnicodeError, because="only an address of this machine can be bound"):
        family, kind, _, _, address = socket.getaddrinfo(hostname, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.bind(address)
        return True
    return False
