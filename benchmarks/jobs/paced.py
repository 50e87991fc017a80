"""Runs a training script unchanged, slowly enough to be disturbed, and writes down when each rank took its steps."""

import os
import runpy
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

SHARED, env = Path("/opt/shared"), os.environ
steps = (SHARED / f"{env['RAYBOOTSTRAP_JOB']}.steps.{env['RAYBOOTSTRAP_ATTEMPT']}.{env['RANK']}").open("w", buffering=1)


def note(*_):
    print(env["RAYBOOTSTRAP_HOST"], time.time(), file=steps)
    if not (SHARED / "hurry").exists():
        time.sleep(0.25)


register_optimizer_step_post_hook(note)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
