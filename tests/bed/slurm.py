"""Debian's real Slurm on a site: the control machine is the login node, and the nodes have no sshd."""

from tests.bed.machine import HOME, PYTHON_BIN, SYSTEM_PATH
from tests.bed.site import CONTROL_ENV, eventually

CONF = f"{HOME}/slurm/slurm.conf"
ENV = {**CONTROL_ENV, "PATH": f"{PYTHON_BIN}:{HOME}/bin:{SYSTEM_PATH}", "SLURM_CONF": CONF}
# These trust every caller, which is safe only inside the test bed.
SETTINGS = """
ClusterName=bed
SlurmctldHost=laptop(10.77.0.254)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=400
StateSaveLocation=/tmp/slurm-state
SlurmdSpoolDir=/tmp/slurm-spool
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
KillWait=60
GresTypes=gpu
NodeName=gpu[01-02] NodeAddr=10.77.0.[1-2] CPUs=6 RealMemory=8000 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES
"""


def start(site):
    """Two nodes with three stand-in GPUs each, which share the login node's home."""
    login = site.control
    login.write("slurm/slurm.conf", SETTINGS)
    login.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    login.write("slurm/gres.conf", "Name=gpu File=/run/nvidia[0-2]\n")
    login.sh(f"mkdir /tmp/slurm-state; SLURM_CONF={CONF} slurmctld")
    for _ in range(2):
        node = site.add_host(sshd=False, sees_checkout=True, mounts={HOME: login.home})
        node.home = login.home
        node.give_gpus(3)
        node.sh("for n in 0 1 2; do mknod /run/nvidia$n c 195 $n; done; mkdir /tmp/slurm-spool")
        node.sh(f"SLURM_CONF={CONF} slurmd")
    eventually(lambda: run(site, "sinfo", "-h", "-o", "%D %T").split() == ["2", "idle"])


def run(site, *words):
    done = site.control.run(words, env=ENV)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sbatch(site, line, *options):
    script = site.project({"job.sbatch": f"#!/bin/sh\n{line}\n"})
    return run(site, "sbatch", "--parsable", "--nodes=2", *options, f"{script}/job.sbatch").strip()


def output(site, job):
    path = site.control.home / f"slurm-{job}.out"
    return path.read_text() if path.exists() else ""


def has_ended(site, job):
    return job not in run(site, "squeue", "-h", "-o", "%i").split()


def await_output(site, job, text, count=1):
    def has_come():
        ended = has_ended(site, job)
        assert output(site, job).count(text) >= count or not ended, output(site, job)
        return output(site, job).count(text) >= count

    eventually(has_come, 300)
