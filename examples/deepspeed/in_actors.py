"""The same class in your own Ray actors, as RL frameworks do it.

raybootstrap submit --working-dir examples/deepspeed -- python in_actors.py
"""

from zero3 import Learner

from raybootstrap.job import WorkerGroup

with WorkerGroup(Learner) as policy:
    print("\n".join(policy.call("train", steps=30)))
