"""What the errors mean that multi-node training meets outside NCCL and CUDA.

They only explain a failure, and say whether to test its host. None of them ends a job or cordons a host.
"""

from __future__ import annotations

import re
from typing import Iterable

from raybootstrap.core.nccl import messages
from raybootstrap.core.nccl.meanings import MEANINGS, Meaning

FAILED_WRITE = r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+|basic_ios::clear: iostream error"
NO_ROOM = r"No space left on device|Disk quota exceeded|Not enough free disk space"
BROKEN_MOUNT = r"Stale file handle|Input/output error|Transport endpoint is not connected|Read-only file system"
# Not NCCL's `WARN`, nor torch's warning that CUDA did not start: those say why it then fails.
WARNING = re.compile(r"\bWARNING\b|Warning: (?!CUDA initialization)|\[W\d* [^\]]*socket\.cpp")
FREE_ROOM = "Free some space there, or keep fewer checkpoints. `raybootstrap clean` shows what old jobs take."
ENLARGE_SHM = "Run: sudo mount -o remount,size=50% /dev/shm (for a container: --shm-size=16g)"

# These come first, since NCCL and torch wrap some of them in messages of their own.
TRAINING_MEANINGS = (
    Meaning(
        r"unable to (write to file|allocate shared memory\S*( for file)?|open shared memory object) </torch_"
        r"|workers are out of shared memory",
        "host",
        "/dev/shm is too small for the data loader's batches.",
        f"{ENLARGE_SHM}, or use fewer workers.",
    ),
    Meaning(
        r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
        "host",
        "A data loader was killed, which most often means that the host ran out of memory.",
        "Use fewer workers or a smaller prefetch_factor, and look for a dataset that grows in memory.",
    ),
    Meaning(
        r"DataLoader worker \(pid(\(s\))? [\d, ]+\) (is killed by signal|exited unexpectedly)",
        "unsure",
        "A data loader died.",
        "Run it with num_workers=0 to see its own error.",
    ),
    Meaning(
        r"received 0 items of ancdata",
        "host",
        "The data loader has more tensors in flight than the limit on open files allows.",
        "Raise the hard limit `nofile`, or call torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    Meaning(r"Disk quota exceeded", "host", "Your disk quota is used up.", FREE_ROOM),
    Meaning(r"^(?!.*(/dev/shm|shared memory)).*No space left on device", "host", "A disk is full.", FREE_ROOM),
    Meaning(
        r"Stale file handle",
        "host",
        "A file on a share was replaced while it was open, or the share's server restarted.",
        "If it comes again, mount that share again, and let only one rank write each file.",
    ),
    Meaning(
        BROKEN_MOUNT,
        "host",
        "A disk or a share refused a read or a write.",
        "Look in `dmesg` there, and check the mount and its server.",
    ),
    Meaning(
        FAILED_WRITE,
        "host",
        "torch.save could not write its file, most often because the disk or your quota is full.",
        "Check the room where it saves, with `df` and `quota`.",
    ),
    Meaning(
        r"PytorchStreamReader failed|SafetensorError.*(MetadataIncomplete|HeaderToo|incomplete metadata)",
        "program",
        "A checkpoint that it loads is cut short or damaged.",
        "Resume from an earlier one. Under --recover, a save in the job's own folder is always restored whole.",
    ),
    Meaning(
        r"environment variable (RANK|WORLD_SIZE|MASTER_ADDR) expected, but not set"
        r"|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'",
        "program",
        "The script expects torchrun's variables, and was started without them.",
        "Submit it with `--launcher torch`.",
    ),
    Meaning(
        r"EADDRINUSE|Address already in use",
        "program",
        "A port that it wanted was taken.",
        "Use the job's MASTER_PORT, or port 0, in place of a fixed number.",
    ),
    Meaning(
        r"retrieving ncclUniqueId from \[0\]|wait timeout after \d+ms, keys"
        r"|Timed out after \d+ seconds waiting for clients"
        r"|Timed out initializing process group in store based barrier|(Error|error): Socket Timeout",
        "program",
        "A rank waited in torch's store for another, most often rank 0, which was busy for longer than the time-out.",
        "Do long preparation before init_process_group, or pass it a longer `timeout`.",
    ),
    Meaning(
        r"can't start new thread|pthread_create failed|fork: (retry: )?Resource temporarily unavailable",
        "host",
        "The limit on processes and threads was reached.",
        "Raise `nproc` in /etc/security/limits.d (for a container: --pids-limit), or set OMP_NUM_THREADS lower.",
    ),
    Meaning(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|killed due to the node running low on memory",
        "program",
        "The host's memory ran out.",
        "Load less at once. Each rank of a host holds its own copy of what it loads.",
    ),
    Meaning(
        r"Expected to have finished reduction in the prior iteration|Expected to mark a variable ready only once",
        "program",
        "DDP needs each parameter to get one gradient in each step, and one got none, or two.",
        "Pass find_unused_parameters=True, or use_reentrant=False with activation checkpointing.",
    ),
    Meaning(
        r"DDP expects same model across all ranks|appears not to match sizes of the same param",
        "program",
        "The ranks have built different models.",
        "Build the model from the same settings and files on every rank.",
    ),
    Meaning(
        r"Cannot re-initialize CUDA in forked subprocess",
        "program",
        "A forked child, such as a data loader, used CUDA.",
        "Keep CUDA out of the dataset, or use the `spawn` start method.",
    ),
    Meaning(
        r"Unable to determine the device handle|CUDA driver initialization failed|CUDA unknown error",
        "gpu",
        "CUDA can no longer reach a GPU.",
        "Look for Xid in `dmesg` there. `raybootstrap check-gpus` tests it.",
    ),
)
# An actor's own last words say more than this, if Ray has passed them on.
ACTOR_DIED = Meaning(
    r"ActorDiedError|RayActorError|WorkerCrashedError",
    "unsure",
    "One of its Ray workers died.",
    "Its own last lines are in the job's log, if it printed any.",
)


def says_no_room(lines: Iterable[str]) -> bool:
    return any(re.search(f"{NO_ROOM}|{FAILED_WRITE}", line) for line in lines)


def explain(lines: Iterable[str]) -> messages.Sign | None:
    lines = list(lines)
    if messages.last_error(lines):
        # The program went on after a warning, and what ended it was the error.
        lines = [line for line in lines if not WARNING.search(line) or messages.ERROR_LINE.search(line)]
    return messages.explain(lines, (*TRAINING_MEANINGS, *MEANINGS, ACTOR_DIED))
