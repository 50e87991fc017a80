"""The same class in your own Ray actors, as RL frameworks do it.

raybootstrap submit --working-dir examples/deepspeed -- python in_actors.py
"""

import argparse

from zero3 import Learner

from raybootstrap.job import WorkerGroup

parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, help="default: all hosts")

with WorkerGroup(Learner, nodes=parser.parse_args().nodes) as policy:
    print("\n".join(policy.call("train", steps=30)))
