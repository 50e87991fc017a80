"""Prints what a rank starts with. Compare it with what it prints under your own mpirun or torchrun.

raybootstrap submit --launcher mpi -- python examples/speed/what_a_rank_gets.py
"""

import json
import os
import resource
import signal
import sys

soft_files, hard_files = resource.getrlimit(resource.RLIMIT_NOFILE)
conditions = {
    "niceness": os.nice(0),
    "blocked_signals": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "cpus": len(os.sched_getaffinity(0)),
    "threads": os.environ.get("OMP_NUM_THREADS"),
    "all_open_files_allowed": soft_files == hard_files,
    "modules_of_the_launcher": [name for name in sys.modules if name.split(".")[0] in ("ray", "raybootstrap")],
}
print(json.dumps(conditions))
