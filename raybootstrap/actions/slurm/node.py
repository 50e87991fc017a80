"""The one task that the helper step has on each node. All that raybootstrap starts there descends from it."""

import json
import os
import signal
import sys
import time

from raybootstrap.actions.managed.worker import Worker, clean_up
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.onhost.rpc.hosts import in_background
from raybootstrap.onhost.system import processes
from raybootstrap.sources import slurm_env
from raybootstrap.transport.peers import Peers

MARK = "raybootstrap-node "


def main() -> int:
    """Reads its orders on stdin, where no other user sees them, and prints where it listens."""
    orders, name = json.loads(sys.stdin.readline()), os.environ["SLURMD_NODENAME"]
    # Or a daemon would escape a Slurm that knows a step's processes by their parents.
    processes.adopt_orphans()
    in_background(_reap)
    inventory = Inventory(name=orders["cluster"], hosts=(Host(name=name, hostname=name),), head=name)
    peers = Peers(inventory, orders["key"], {}, slurm_env.for_jobs(os.environ), "node")
    worker = Worker(peers, name, "`raybootstrap slurm`", lambda event: None)
    signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
    try:
        share = slurm_env.share_of_node(os.environ, port=worker.listen(0, caller=None))
        print(MARK + share.model_dump_json(), flush=True)
        worker.run(orders["wait"])
    finally:
        left = clean_up(peers, name)
    print(*left, sep="\n", file=sys.stderr)
    return bool(left)


def _reap() -> None:
    while True:
        try:
            os.wait()
        except ChildProcessError:
            time.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
