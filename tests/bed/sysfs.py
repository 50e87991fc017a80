"""sysfs trees of GPU servers, laid out as the kernel lays them out."""

import os

ZERO_GID = ":".join(["0000"] * 8)
LINK_LOCAL_GID = "fe80:0000:0000:0000:0a88:c2ff:fe00:0001"
# The bus of each GPU, as the stand-in nvidia-smi numbers them.
GPU_BUSES = range(0x1A, 0x22)


class Sysfs:
    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(os.path.relpath(self.root / target, (self.root / path).parent))

    def pci(self, switch, bus, vendor, kind):
        """A device behind that PCIe switch; with None, straight on a root port of its own."""
        above = f"pci0000:f0/0000:f0:{bus & 31:02x}.{bus >> 5}"
        if switch is not None:
            above = f"pci0000:e{switch}/0000:e{switch}:01.0/0000:d{switch}:00.0/0000:c{switch}:{bus & 31:02x}.0"
        folder = f"sys/devices/{above}/0000:{bus:02x}:00.0"
        self.write(f"{folder}/vendor", vendor)
        self.write(f"{folder}/class", kind)
        self.link(f"sys/bus/pci/devices/0000:{bus:02x}:00.0", folder)
        return folder

    def gpus(self, switches):
        for switch, bus in zip(switches, GPU_BUSES, strict=True):
            self.pci(switch, bus, "0x10de", "0x030200")

    def rdma(self, name, switch, bus, layer, rate, *, up=True, vendor="0x15b3", nic=None, ipv4_gid=None, lanes=16):
        device = self.pci(switch, bus, vendor, "0x020700")
        self.write(f"{device}/max_link_speed", "32.0 GT/s PCIe")
        self.write(f"{device}/max_link_width", lanes)
        folder = f"{device}/infiniband/{name}"
        self.write(f"{folder}/ports/1/state", "4: ACTIVE" if up else "1: DOWN")
        self.write(f"{folder}/ports/1/link_layer", layer)
        self.write(f"{folder}/ports/1/rate", f"{rate} Gb/sec (4X NDR)")
        self.link(f"{folder}/device", device)
        self.link(f"sys/class/infiniband/{name}", folder)
        if nic:
            self.write(f"{device}/net/{nic}/type", 1)
        for index in range(8):
            is_ipv4 = ipv4_gid is not None and index in (ipv4_gid - 1, ipv4_gid)
            gid = f"{ZERO_GID[:25]}ffff:0a00:00{bus:02x}" if is_ipv4 else LINK_LOCAL_GID if index < 2 else ZERO_GID
            self.write(f"{folder}/ports/1/gids/{index}", gid)
            if gid != ZERO_GID:
                self.write(f"{folder}/ports/1/gid_attrs/types/{index}", "RoCE v2" if index % 2 else "IB/RoCE v1")
                self.write(f"{folder}/ports/1/gid_attrs/ndevs/{index}", nic)


DGX_RAILS = (0, 3, 4, 5, 6, 9, 10, 11)


def dgx_h100(root, down=(), slow=()):
    """A rail beside each GPU. Two storage ports are as fast as the rails, and two more were never cabled."""
    tree = Sysfs(root)
    tree.gpus(range(8))
    for number in range(12):
        switch = DGX_RAILS.index(number) if number in DGX_RAILS else None
        up, rate = number not in (2, 8, *down), 200 if number in slow else 400
        tree.rdma(f"mlx5_{number}", switch, 0x40 + number, "InfiniBand", rate, up=up, nic=f"ibp{number}s0")


def roce_server(root, ipv4_gid=3, behind_switches=True):
    """Two GPUs and one RoCE port on each switch, and a management port."""
    tree = Sysfs(root)
    tree.gpus([number // 2 if behind_switches else None for number in range(8)])
    for number in range(4):
        switch = number if behind_switches else None
        tree.rdma(f"mlx5_{number}", switch, 0x40 + number, "Ethernet", 200, nic=f"ens{number}np0", ipv4_gid=ipv4_gid)
    tree.rdma("mlx5_bond_0", None, 0x50, "Ethernet", 25, nic="bond0", ipv4_gid=3)


def p5(root, plugins=("libnccl-net.so", "libnccl-net-ofi.so")):
    tree = Sysfs(root)
    tree.gpus(range(8))
    for number in range(32):
        tree.rdma(f"rdmap{79 + number}s0", number // 4, 0x40 + number, "Unknown", 100, vendor="0x1d0f")
    tree.write("opt/amazon/efa/lib/libfabric.so.1", "")
    for plugin in plugins:
        tree.write(f"opt/amazon/ofi-nccl/lib/{plugin}", "")


def dgx_spark(root, cabled=(0,)):
    """Its one ConnectX-7 has two sockets, and shows each on both of its two narrow PCIe links."""
    tree = Sysfs(root)
    tree.pci(None, GPU_BUSES[0], "0x10de", "0x030000")
    for link, prefix in enumerate(("rocep1s0", "roceP2p1s0")):
        for socket in (0, 1):
            name, bus = f"{prefix}f{socket}", 0x40 + 2 * link + socket
            tree.rdma(name, None, bus, "Ethernet", 200, up=socket in cabled, nic=f"en{name[4:]}", ipv4_gid=3, lanes=4)


def azure_nd_h100(root):
    """The hypervisor hides the PCIe switches. Accelerated Networking is a ConnectX too."""
    tree = Sysfs(root)
    tree.gpus([None] * 8)
    tree.rdma("mlx5_an0", None, 0x50, "Ethernet", 100, nic="enP1s1")
    for number in range(8):
        tree.rdma(f"mlx5_ib{number}", None, 0x40 + number, "InfiniBand", 400, nic=f"ib{number}")


def gb200(root):
    """A compute tray: four ConnectX-7 and two BlueField-3 of two ports each, all on the processors' own root ports."""
    tree = Sysfs(root)
    for number in range(4):
        tree.pci(None, GPU_BUSES[number], "0x10de", "0x030200")
        tree.rdma(f"mlx5_{number}", None, 0x40 + number, "InfiniBand", 400, nic=f"ibp{number}s0")
        tree.rdma(f"mlx5_{4 + number}", None, 0x50 + number, "Ethernet", 200, nic=f"enp{number}s0", ipv4_gid=3)


def flat_server(root, down=()):
    """Eight rails and a storage port, which nothing tells apart."""
    tree = Sysfs(root)
    tree.gpus([None] * 8)
    for number in range(9):
        tree.rdma(f"mlx5_{number}", None, 0x40 + number, "InfiniBand", 400, up=number not in down)
