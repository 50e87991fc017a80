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
from raybootstrap.onhost.system.files import read_record, read_text, write_record
from raybootstrap.onhost.trials import gpu_test
from raybootstrap.onhost.trials.trial_files import POLL_SECONDS, Ending, RankSetting, TrialOrder, process_in


def main() -> None:
    """Imports torch while Ray starts, before the check is submitted."""
    limits.raise_soft_limits()
    serve(Path(sys.argv[1]), float(sys.argv[2]))


def serve(folder: Path, import_seconds: float) -> NoReturn:
    # Keeps a stray `torch.cuda.is_available()` from starting CUDA, which would not survive a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # The import makes many objects and no garbage, and a trial that scanned them would copy their pages.
    gc.disable()
    collective.import_torch(import_seconds)
    gc.freeze()
    gc.enable()
    write_record(folder / "forker", processes.identity(os.getpid()), sync=False)
    begun: set[Path] = set()
    running: dict[int, TrialOrder] = {}
    while process_in(folder / "director") and not (folder / "end").exists():
        for order in filter(None, (read_record(path, TrialOrder) for path in folder.glob("[0-9]*.order"))):
            if _stem(folder, order) not in begun:
                begun.add(_stem(folder, order))
                running[_begin(folder, order)] = order
        running = {pid: order for pid, order in running.items() if not _has_ended(folder, pid, order)}
        time.sleep(POLL_SECONDS)
    os._exit(0)


def _stem(folder: Path, order: TrialOrder) -> Path:
    return folder / f"{order['number']}-{order['local']}"


def _log(folder: Path, order: TrialOrder, lines: list[str]) -> None:
    with open(folder / f"{order['local']}.log", "a", encoding="utf-8", errors="replace") as log:
        log.writelines(f"{line}\n" for line in lines)


def _begin(folder: Path, order: TrialOrder) -> int:
    _log(folder, order, [order["title"]])
    child = os.fork()
    if not child:
        _be_the_trial(folder, order)
    write_record(folder / f"{order['local']}.trial", processes.identity(child), sync=False)
    return child


def _has_ended(folder: Path, pid: int, order: TrialOrder) -> bool:
    # Without its rank, the GPU may be another job's.
    if not process_in(folder / f"{order['local']}.rank"):
        os.kill(pid, signal.SIGKILL)
    ended, wait_status = os.waitpid(pid, os.WNOHANG)
    if ended:
        stem = _stem(folder, order)
        said, news = read_text(stem.with_suffix(".out")), collective.nccl_news(read_text(stem.with_suffix(".nccl")))
        _log(folder, order, [*said.splitlines(), *news])
        write_record(stem.with_suffix(".status"), Ending(status=processes.exit_status(wait_status)), sync=False)
    return bool(ended)


def _be_the_trial(folder: Path, order: TrialOrder) -> NoReturn:
    status, stem = 1, _stem(folder, order)
    try:
        output = os.open(stem.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        processes.die_with_parent()
        setting = read_record(folder / f"{order['local']}.setting", RankSetting)
        assert setting
        os.chdir(setting["cwd"])
        os.environ.update({**setting["env"], **order["env"]})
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
