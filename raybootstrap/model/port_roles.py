"""Tells a host's rails from its other RDMA ports: NVSwitch bridges, DPUs, storage NICs and virtual functions."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from raybootstrap.model.rdma import SWITCH_DEPTH, RdmaPort

# Some ports are the fabric if they have this many times the rate of the rest.
CLEAR_LEAD = 2
LEAD_OVER_MANAGEMENT = 4
GPUS_WITH_NVSWITCH_BRIDGE = re.compile(r"\bB\d00\b")
BRIDGE_FUNCTIONS = 4

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
PciPath = tuple[str, ...]


class CardModel(NamedTuple):
    kind: str | None
    board_id: str
    # These two stand in where the board id is not known, and are 0 where it is.
    port_count: int
    gbit: float


def nvswitch_bridges(ports: Sequence[RdmaPort], gpu_model: str) -> list[RdmaPort]:
    """Finds the ports that manage the host's NVSwitches. Not every function of that card bears the mark."""
    cards = {port.card for port in ports if port.is_nvswitch_bridge}
    if not cards and GPUS_WITH_NVSWITCH_BRIDGE.search(gpu_model):
        # A board id that we don't know. No InfiniBand NIC has four physical functions, and a host has one bridge.
        physical = [port for port in ports if port.kind == "InfiniBand" and not port.physical_function]
        by_card = group_by(physical, lambda port: port.card)
        alike = {
            card for card, group in by_card.items() if len({port.pci_address for port in group}) == BRIDGE_FUNCTIONS
        }
        cards = alike if len(alike) == 1 else set()
    return [port for port in ports if port.card in cards and port.link_layer == "InfiniBand"]


def without_spare_functions(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """Keeps a physical port and drops its virtual functions, unless only they have an address and can be opened."""
    kept = []
    for functions in group_by(_without_representors(ports), lambda port: port.slot).values():
        physical = [port for port in functions if not port.physical_function]
        ready = [port for port in functions if _is_ready(port)]
        kept += [port for port in ready if not port.physical_function] or ready or physical or functions
    return kept


def _is_ready(port: RdmaPort) -> bool:
    return port.is_usable and (port.kind != "RoCE" or bool(port.ipv4_gid_indexes))


def _without_representors(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """In switchdev mode, a RoCE device has further ports that stand for its virtual functions and its uplinks."""
    further = [port for port in ports if port.port != "1" and port.kind == "RoCE" and not port.has_address]
    if not further:
        return list(ports)
    parents = {port.physical_function for port in ports if _is_ready(port)}
    with_gids = {port.pci_address for port in ports if port.gids}
    representors = [
        port for port in further if port.pci_address in parents or (not port.gids and port.pci_address in with_gids)
    ]
    return without(ports, representors)


def beside_the_gpus(ports: Sequence[RdmaPort], gpu_paths: Sequence[PciPath]) -> list[RdmaPort]:
    """Finds the ports of the usual card behind the GPUs' PCIe switches. Empty unless every GPU has one."""
    switches = {path[:SWITCH_DEPTH] for path in gpu_paths}
    near = [port for port in ports if len(port.pci_path) > SWITCH_DEPTH and port.switch in switches]
    rails = _of_the_usual_card(near)
    if len({port.kind for port in rails}) != 1 or _are_for_management(rails, without(ports, near)):
        return []
    served = {port.switch for port in rails}
    by_card = group_by(near, lambda port: port.card)
    # A card that was replaced may have another board id, and is still its GPU's only one.
    replacements = [
        port
        for port in near
        if port.switch not in served
        and len(by_card[port.card]) == len(by_card[rails[0].card])
        and could_replace(port, rails)
    ]
    return rails + replacements if served | {port.switch for port in replacements} == switches else []


def one_card_for_each_gpu(ports: Sequence[RdmaPort], gpu_count: int) -> list[RdmaPort]:
    """Finds the ports of the one model that has a card for each GPU, if nothing else is faster.

    This is for Grace, whose NICs and GPUs are under different root ports, and for a virtual machine, which hides them.
    """
    models = [group for group in by_model(ports).values() if total_gbit(group)]
    matching = [group for group in models if gpu_count > 1 and len({port.card for port in group}) % gpu_count == 0]
    if len(matching) != 1:
        return []
    rest = without(ports, matching[0])
    is_fastest = top_gbit(matching[0]) >= top_gbit(rest) and total_gbit(matching[0]) >= total_gbit(rest)
    return matching[0] if is_fastest else []


def of_the_leading_kind(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """Finds the ports of InfiniBand or of RoCE, where both are active and one has a clear lead."""
    infiniband_gbit = top_gbit(port for port in ports if port.kind == "InfiniBand")
    # A RoCE port is active as soon as it is cabled, whether or not anyone means to use it.
    in_use = [port for port in ports if port.has_address or port.gbit > infiniband_gbit]
    kind = {port.kind for port in fastest_kind(in_use)}
    leading = [port for port in ports if port.kind in kind]
    has_lead = total_gbit(fastest_kind(in_use)) >= CLEAR_LEAD * total_gbit(without(in_use, leading))
    return leading if has_lead and total_gbit(without(ports, leading)) else []


def fastest_kind(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """The ports of the kind whose active ones have the highest rate together."""
    kinds = [[port for port in ports if port.kind == kind] for kind in ("InfiniBand", "RoCE")]
    return max(kinds, key=total_gbit)


def could_replace(port: RdmaPort, rails: Sequence[RdmaPort]) -> bool:
    """Whether a port in a rail's place may be a rail. One that is both of another model and slower is not."""
    is_lesser_card = port.board_id != rails[0].board_id and port.is_active and port.gbit < top_gbit(rails)
    return port.kind == rails[0].kind and not is_lesser_card


def by_model(ports: Sequence[RdmaPort]) -> dict[CardModel, list[RdmaPort]]:
    by_card = group_by(ports, lambda port: port.card)

    def model(port: RdmaPort) -> CardModel:
        if port.board_id:
            return CardModel(port.kind, port.board_id, 0, 0)
        return CardModel(port.kind, "", len(by_card[port.card]), top_gbit(by_card[port.card]))

    return group_by(ports, model)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def without(ports: Iterable[RdmaPort], unwanted: Iterable[RdmaPort]) -> list[RdmaPort]:
    names = {port.name for port in unwanted}
    return [port for port in ports if port.name not in names]


def total_gbit(ports: Iterable[RdmaPort]) -> float:
    return sum(port.gbit for port in ports if port.is_active)


def top_gbit(ports: Iterable[RdmaPort]) -> float:
    return max((port.gbit for port in ports if port.is_active), default=0)


def _are_for_management(near: Sequence[RdmaPort], far: Sequence[RdmaPort]) -> bool:
    """Whether the ports beside the GPUs are a slow Ethernet card's, which may be in any slot."""
    is_slow = top_gbit(far) >= LEAD_OVER_MANAGEMENT * top_gbit(near) and total_gbit(far) >= total_gbit(near)
    return is_slow and near[0].kind == "RoCE"


def _of_the_usual_card(near: Sequence[RdmaPort]) -> list[RdmaPort]:
    """Keeps the model that is behind the most switches. Of several, it keeps all that none clearly outruns."""
    models = [group for group in by_model(near).values() if any(port.is_active for port in group)]
    reach = [len({port.switch for port in group}) for group in models]
    rivals = [group for group, switches in zip(models, reach, strict=True) if switches == max(reach)]

    def outruns(first: list[RdmaPort], second: list[RdmaPort]) -> bool:
        if top_gbit(first) == top_gbit(second):
            return total_gbit(first) >= CLEAR_LEAD * total_gbit(second) > 0
        return top_gbit(first) >= CLEAR_LEAD * top_gbit(second) and total_gbit(first) >= total_gbit(second)

    return [port for group in rivals if not any(outruns(other, group) for other in rivals) for port in group]
