"""Loads the real libnccl, and points its CUDA runtime at standin.c, in memory only."""

import ctypes
import functools
import json
import os
from pathlib import Path

HERE = Path(__file__).parent
# Loaded first, so that NCCL's own dlopen of this soname finds it.
cuda = ctypes.CDLL(str(HERE / "libnvidia-ml.so.1"))

TOPOLOGY = """<system version="1">
<cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85" affinity="3">{}</cpu>
</system>"""
PCI_DEVICE = """<pci busid="0000:{:02x}:00.0" class="0x030000" vendor="0x10de" device="0x2330"
 subsystem_vendor="0x10de" subsystem_device="0x0" link_speed="16.0 GT/s PCIe" link_width="16"/>""".replace("\n", "")


def hardware():
    """What the stand-in nvidia-smi reads too. A test may change it at any time."""
    return json.loads(Path("~/bin/nvidia-smi.json").expanduser().read_text())


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def redirect(at, function):
    assert cuda.standin_redirect(ctypes.c_void_p(at), ctypes.c_void_p(address(function))) == 0


def redirect_runtime(path, index_name):
    library, index = ctypes.CDLL(str(path)), json.loads((HERE / index_name).read_text())
    anchor = address(library[index["anchor"]])
    for name, offset in index["offsets"].items():
        redirect(anchor + offset, getattr(cuda, name, cuda.succeed))
    return library


@functools.cache
def load():
    count = len(hardware()["gpus"])
    cuda.standin_set_gpus(count)
    # sysfs has no such PCI devices.
    topology = os.memfd_create("topology")
    os.write(topology, TOPOLOGY.format("".join(PCI_DEVICE.format(0x1A + index) for index in range(count))).encode())
    os.environ["NCCL_TOPO_FILE"] = f"/proc/self/fd/{topology}"
    return redirect_runtime(HERE / "nvidia/nccl/lib/libnccl.so.2", "libnccl.json")
