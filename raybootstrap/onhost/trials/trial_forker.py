"""Imports torch once for a host, and forks for each trial that the mailbox orders on any of its ranks.

So a trial starts in a moment, has CUDA and NCCL all to itself, and can be killed when it hangs.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from raybootstrap.onhost import collective
from raybootstrap.onhost.system import limits, processes
from raybootstrap.onhost.system.files import read_record, read_text
from raybootstrap.onhost.trials import gpu_test
from raybootstrap.onhost.trials.trial_files import POLL_SECONDS, TrialFiles, TrialOrder, TrialProcess, process_of


def main() -> None:
    """Imports torch while Ray starts, before the check is submitted."""
    limits.raise_soft_limits()
    serve(TrialFiles(Path(sys.argv[1])), float(sys.argv[2]))


def serve(files: TrialFiles, import_seconds: float) -> NoReturn:
    # Keeps a stray `torch.cuda.is_available()` from starting CUDA, which would not survive a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # The import makes many objects and no garbage, and a trial that scanned them would copy their pages.
    gc.disable()
    collective.import_torch(import_seconds)
    gc.freeze()
    gc.enable()
    files.write("forker", processes.identity(os.getpid()))
    begun: set[Path] = set()
    running: dict[int, TrialOrder] = {}
    while (director := files.director()) and process_of(director) and director["status"] is None:
        for order in filter(None, (read_record(path, TrialOrder) for path in files.folder.glob("[0-9]*.order"))):
            if _stem(files, order) not in begun:
                begun.add(_stem(files, order))
                running[_begin(files, order)] = order
        running = {pid: order for pid, order in running.items() if not _has_ended(files, pid, order)}
        time.sleep(POLL_SECONDS)
    os._exit(0)


def _stem(files: TrialFiles, order: TrialOrder) -> Path:
    return files.folder / f"{order['number']}-{order['local']}"


def _log(files: TrialFiles, order: TrialOrder, lines: list[str]) -> None:
    with open(files.folder / f"{order['local']}.log", "a", encoding="utf-8", errors="replace") as log:
        log.writelines(f"{line}\n" for line in lines)


def _record(files: TrialFiles, order: TrialOrder, pid: int, status: int | None) -> None:
    trial = TrialProcess(process=processes.identity(pid), number=order["number"], status=status)
    files.write(f"{order['local']}.trial", trial)


def _begin(files: TrialFiles, order: TrialOrder) -> int:
    _log(files, order, [order["title"]])
    child = os.fork()
    if not child:
        _be_the_trial(files, order)
    _record(files, order, child, None)
    return child


def _has_ended(files: TrialFiles, pid: int, order: TrialOrder) -> bool:
    # Without its rank, the GPU may be another job's.
    if not process_of(files.rank(order["local"])):
        os.kill(pid, signal.SIGKILL)
    ended, wait_status = os.waitpid(pid, os.WNOHANG)
    if ended:
        stem = _stem(files, order)
        said, news = read_text(stem.with_suffix(".out")), collective.nccl_news(read_text(stem.with_suffix(".nccl")))
        _log(files, order, [*said.splitlines(), *news])
        _record(files, order, pid, processes.exit_status(wait_status))
    return bool(ended)


def _be_the_trial(files: TrialFiles, order: TrialOrder) -> NoReturn:
    status, stem = 1, _stem(files, order)
    try:
        output = os.open(stem.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        processes.die_with_parent()
        rank = files.rank(order["local"])
        assert rank
        os.chdir(rank["cwd"])
        os.environ.update({**rank["env"], **order["env"]})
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
