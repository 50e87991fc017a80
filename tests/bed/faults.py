"""Makes one host's ranks misbehave inside real collectives."""

FAULTY = """
import os, signal, time, torch.distributed as dist
real = dist.reduce_scatter_single
def faulty(output, given):
    {action}
dist.reduce_scatter_single = faulty
"""
SENDS_WRONG_VALUES = "real(output, given + 1)"
SKIPS = "pass"
HANGS = "time.sleep(600)"
IS_STOPPED = "os.kill(os.getpid(), signal.SIGSTOP)"


def plant(host, source, file="sitecustomize.py"):
    """Returns the option that makes a job load it. Other hosts have no such folder."""
    folder = f"fault-{host.name}-{len(list(host.home.glob('fault-*')))}"
    return "--env=PYTHONPATH=" + host.write(f"{folder}/{file}", source).rpartition("/")[0]


def misbehave(host, action):
    return plant(host, FAULTY.format(action=action))
