"""A rank of the check's job. It imports torch once, and forks for each trial that the mailbox orders.

So a trial starts in a moment, has CUDA and NCCL all to itself, and can be killed when it hangs.
"""

from __future__ import annotations

import os
import sys
import time
import traceback
from pathlib import Path

from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.core.records import ProcessIdentity
from raybootstrap.onhost import collective
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.system.files import read_record, read_text, write_record
from raybootstrap.onhost.trials import gpu_test
from raybootstrap.onhost.trials.letters import Ending, TrialOrder, folder_of

POLL_SECONDS = 0.05


def main() -> None:
    folder = folder_of(node_state.current(), os.environ[JOB_VARIABLE])
    local, done = os.environ["LOCAL_RANK"], None
    write_record(folder / f"{local}.rank", processes.identity(os.getpid()), sync=False)
    _end_if_abandoned(folder)
    # Keeps a stray `torch.cuda.is_available()` from starting CUDA, which would not survive a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    collective.import_torch(float(sys.argv[1]))
    write_record(folder / f"{local}.ready", Ending(status=0), sync=False)
    while not (end := read_record(folder / "end", Ending)):
        order = read_record(folder / f"{local}.order", TrialOrder)
        if order and order["number"] != done:
            done = order["number"]
            _run(order, folder / f"{done}-{local}")
        _end_if_abandoned(folder)
        time.sleep(POLL_SECONDS)
    os._exit(end["status"])


def _end_if_abandoned(folder: Path) -> None:
    if not processes.recognise(read_record(folder / "director", ProcessIdentity)) and not (folder / "end").exists():
        print("The command that ran this check has gone.", flush=True)
        os._exit(1)


def _run(order: TrialOrder, stem: Path) -> None:
    print(order["title"], flush=True)
    child = os.fork()
    if not child:
        _be_the_trial(order, stem)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        _end_if_abandoned(stem.parent)
        time.sleep(POLL_SECONDS)
    status = processes.exit_status(ended[1])
    write_record(stem.with_suffix(".status"), Ending(status=status), sync=False)
    lines = read_text(stem.with_suffix(".out")).splitlines()
    lines += collective.nccl_news(read_text(stem.with_suffix(".nccl")))
    print("\n".join(lines), flush=True)


def _be_the_trial(order: TrialOrder, stem: Path) -> None:
    status = 1
    try:
        output = os.open(stem.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        processes.die_with_parent()
        os.environ.update(order["env"])
        if order["program"] == "gpu_test":
            gpu_test.run(*order["flags"])
        else:
            collective.log_nccl_to(str(stem.with_suffix(".nccl")))
            group = {"init_method": order["place"], "rank": order["rank"], "world_size": order["world_size"]}
            collective.run(collective.parse_options(order["flags"]), group if order["place"] else {})
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
