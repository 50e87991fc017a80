"""What Ray's own processes need of a host, as opposed to a job's."""

from __future__ import annotations

import json
import os

from raybootstrap.core.copied_variables import with_fingerprints
from raybootstrap.core.names import DAEMON_VARIABLE

# Between them, these import all that the daemons do.
MODULES = ("ray.scripts.scripts", "ray.dashboard.modules.reporter.reporter_agent", "ray.dashboard.modules.job.job_head")
# A socket's path holds 107 bytes, and Python's multiprocessing adds up to 40.
LONGEST_TMPDIR = 60
# In a node's own folder: a link to our code.
CODE_LINK = "code"
PLUGINS_VARIABLE, PLUGIN = "RAY_RUNTIME_ENV_PLUGINS", "raybootstrap.onhost.ray_adapter.own_variables.OwnVariables"


def environment(of_jobs: dict[str, str], node_dir: str) -> dict[str, str]:
    tmpdir = next(filter(None, map(of_jobs.get, ("TMPDIR", "TEMP", "TMP"))), "")
    return {**of_jobs, "TMPDIR": node_dir} if len(os.fsencode(tmpdir)) > LONGEST_TMPDIR else of_jobs


def raylet_environment(of_jobs: dict[str, str], node_dir: str) -> dict[str, str]:
    """Adds our code, for our plugin and for the workers of jobs that we did not start."""
    # A site's own list is joined as text, so that a mistake in it is Ray's to report.
    sites = of_jobs.get(PLUGINS_VARIABLE, "").strip()[1:-1].strip()
    plugins = ",".join(filter(None, [sites, json.dumps({"class": PLUGIN})]))
    ours = {"PYTHONPATH": python_path(of_jobs, node_dir), PLUGINS_VARIABLE: f"[{plugins}]"}
    return with_fingerprints({**environment(of_jobs, node_dir), **ours})


def python_path(of_jobs: dict[str, str], node_dir: str) -> str:
    return os.pathsep.join(filter(None, [os.path.join(node_dir, CODE_LINK), of_jobs.get("PYTHONPATH")]))


def marked(env: dict[str, str]) -> dict[str, str]:
    """Marks the environment of a process of ours that stands for one of Ray's.

    A bundled Ray gives it the daemons' packages.
    """
    return {**env, DAEMON_VARIABLE: "1"}
