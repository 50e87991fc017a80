"""Gives CPU torch a "cuda" device that is the CPU, and an "nccl" backend that connects by the real NCCL.

Once NCCL has connected, gloo moves the data. A GPU misbehaves as the hardware file's `faults` say.
"""

import ctypes
import os
import time
import types

import standin_nccl
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# Each with the place of its input among the arguments.
COLLECTIVES = {
    "allreduce": 0,
    "broadcast": 0,
    "allgather": 1,
    "all_gather_single": 1,
    "reduce_scatter_single": 1,
    "all_to_all_single": 1,
    "barrier": None,
}
ADVICE = """CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""  # noqa: E501
context = types.SimpleNamespace(pid=None, ordinal=0, fault=None)


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def visible_gpus():
    gpus, mask = standin_nccl.hardware()["gpus"], os.environ.get("CUDA_VISIBLE_DEVICES")
    by_name = {name: gpu for gpu in gpus for name in (str(gpu["index"]), gpu["uuid"])}
    return gpus if mask is None else [by_name[name] for name in mask.split(",") if name in by_name]


def fault():
    return standin_nccl.hardware()["faults"].get(str(visible_gpus()[context.ordinal]["index"]))


def cuda_error(text):
    return torch.AcceleratorError(f"CUDA error: {text}\n{ADVICE}")


def start_cuda():
    if context.pid not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    context.pid, torch.cuda._initialized = os.getpid(), True
    if fault() == "old-driver":
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"
        )
    nccl = standin_nccl.load()
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    return nccl


def set_device(device):
    start_cuda()
    ordinal = device if isinstance(device, int) else torch.device(device).index or 0
    if standin_nccl.cuda.cudaSetDevice(ordinal):
        raise cuda_error("invalid device ordinal")
    context.ordinal = ordinal
    context.fault = fault()


def device_properties(device=None):
    """A GPU whose fault is `fewer-sms` is sound, and rounds one value of a product in another way."""
    return types.SimpleNamespace(multi_processor_count=114 if fault() == "fewer-sms" else 132)


def check(status):
    if status:
        nccl = start_cuda()
        summary, detail = nccl.ncclGetErrorString(status).decode(), nccl.ncclGetLastError(None).decode()
        raise dist.DistBackendError(f"NCCL error: {summary}\nLast error:\n{detail}")


class ProcessGroupNCCL(dist.ProcessGroup):
    """As torch's own, it connects at the first collective."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.store, self.timeout = store, options._timeout
        self.communicator, self.gloo = ctypes.c_void_p(), None

    def connect(self):
        nccl, rank, size, unique = start_cuda(), self.rank(), self.size(), UniqueId()
        if rank == 0:
            check(nccl.ncclGetUniqueId(ctypes.byref(unique)))
            self.store.set("id", bytes(unique))
        unique = UniqueId.from_buffer_copy(self.store.get("id"))
        check(nccl.ncclCommInitRank(ctypes.byref(self.communicator), size, unique, rank))
        self.gloo = dist.ProcessGroup(self.store, rank, size)
        backend = dist.ProcessGroupGloo(self.store, rank, size, self.timeout)
        self.gloo._set_default_backend(self.BackendType.GLOO)
        self.gloo._register_backend(torch.device("cpu"), self.BackendType.GLOO, backend)

    def misbehave(self, given):
        kind = fault()
        if kind == "ecc":
            raise cuda_error("uncorrectable ECC error encountered")
        if kind == "p2p" and self.size() > 1 and not os.environ.get("NCCL_P2P_DISABLE"):
            raise cuda_error("an illegal memory access was encountered")
        tensor = given[0] if isinstance(given, list) else given
        if kind == "wrong-values" and tensor is not None and tensor.dtype == torch.float32:
            tensor.view(-1)[0] += 1

    def shutdown(self):
        if self.communicator:
            check(start_cuda().ncclCommDestroy(self.communicator))

    def getBackendName(self):
        return "nccl"

    def _set_sequence_number_for_group(self):
        pass


def by_gloo(name, input_at):
    def collective(self, *args, **kwargs):
        if not self.gloo:
            self.connect()
        self.misbehave(None if input_at is None else args[input_at])
        return getattr(self.gloo, name)(*args, **kwargs)

    return collective


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **(kwargs or {}))
        return function(*map(on_cpu, args), **{key: on_cpu(value) for key, value in (kwargs or {}).items()})


def on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_cuda else value


def faulty_product(multiply):
    """A slow GPU takes four times as long, by the processor's time. A wrong one is off in one value."""

    def product(*args, **kwargs):
        start = time.thread_time()
        result = multiply(*args, **kwargs)
        if context.fault == "slow":
            spent = time.thread_time() - start
            while time.thread_time() < start + 4 * spent:
                pass
        if context.fault == "wrong-products":
            result.view(-1)[7] += 1
        if context.fault == "fewer-sms" and args[0][0].frac().any():
            result.view(-1)[7] += 2**-7
        return result

    return product


def install():
    torch.mm = faulty_product(torch.mm)
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name, input_at in COLLECTIVES.items():
        setattr(ProcessGroupNCCL, name, by_gloo(name, input_at))
    # register_backend would not do: c10d's own branch for NCCL comes first.
    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    # c10d asks for this as it logs an error.
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch.cuda.is_available = lambda: bool(visible_gpus())
    # Or torch would call into CUDA, as when it seeds the generators.
    torch.cuda.is_initialized = lambda: False
    torch.cuda.device_count = lambda: len(visible_gpus())
    torch.cuda.set_device = set_device
    torch.cuda.get_device_properties = device_properties
    torch.cuda.synchronize = lambda device=None: None
    # So little that a check stops at 16 MiB.
    torch.cuda.mem_get_info = lambda device=None: (256 << 20, 256 << 20)
    torch.cuda.is_current_stream_capturing = lambda: False
    CudaIsCpu().__enter__()
