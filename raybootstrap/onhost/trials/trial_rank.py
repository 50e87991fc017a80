"""A rank of the check's job. It holds one GPU's place, and its variables are those of that GPU's trials.

The trials themselves are children of the host's one `trial_forker`.
"""

from __future__ import annotations

import os
import sys
import time

from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import processes
from raybootstrap.onhost.trials import trial_forker
from raybootstrap.onhost.trials.trial_files import POLL_SECONDS, Rank, TrialFiles, process_of


def main() -> None:
    files, local = TrialFiles.of_job(node_state.current(), os.environ[JOB_VARIABLE]), os.environ["LOCAL_RANK"]
    rank = Rank(process=processes.identity(os.getpid()), env=dict(os.environ), cwd=os.getcwd(), is_ready=False)
    files.write(f"{local}.rank", rank)
    if local == "0":
        _ensure_forker(files, float(sys.argv[1]))
    while not files.forker():
        _pause(files)
    (files.folder / f"{local}.log").touch()
    files.write(f"{local}.rank", {**rank, "is_ready": True})
    with open(files.folder / f"{local}.log", "rb") as log:
        while True:
            # In this order, since the forker ends with the test, and has written all of the log by then.
            forker, director = processes.recognise(files.forker()), files.director()
            sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
            if director and director["status"] is not None:
                os._exit(director["status"])
            _pause(files)
            if not forker:
                sys.exit("The process that runs this host's trials has gone.")


def _ensure_forker(files: TrialFiles, seconds: float) -> None:
    """Makes sure that a forker has imported torch.

    One that was started early, and failed, is started again here, where its last words reach the job's log.
    """
    deadline = time.monotonic() + seconds
    while files.early_forker():
        if files.forker():
            return
        _pause(files)
    child = os.fork()
    if not child:
        processes.die_with_parent()
        trial_forker.serve(files, max(1, deadline - time.monotonic()))
    while not files.forker():
        ended, wait_status = os.waitpid(child, os.WNOHANG)
        if ended:
            status = processes.exit_status(wait_status)
            os._exit(128 - status if status < 0 else status or 1)
        _pause(files)


def _pause(files: TrialFiles) -> None:
    # A director that ends in good order has first written the status.
    if not process_of(files.director()):
        director = files.director()
        if not director or director["status"] is None:
            sys.exit("The command that ran this check has gone.")
    time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main()
