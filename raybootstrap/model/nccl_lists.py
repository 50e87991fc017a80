"""The grammar that NCCL_SOCKET_IFNAME and NCCL_IB_HCA share: `[^][=]name[:port],...`."""


def selects(setting: str, name: str, port: str | None = None, most: int | None = None) -> bool:
    """Names are prefixes, unless the list begins with `=`. A leading `^` inverts the list."""
    names = setting.removeprefix("^")
    entries = [entry.split(":") for entry in names.removeprefix("=").split(",") if entry][:most]
    matched = not entries or any(
        (name == wanted if names.startswith("=") else name.startswith(wanted))
        and (not port or ports[:1] in ([], [port]))
        for wanted, *ports in entries
    )
    return matched != setting.startswith("^")
