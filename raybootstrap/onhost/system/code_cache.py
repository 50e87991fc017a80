"""Puts our sources on a host's disk, for daemons and jobs, which outlive the connection."""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path

from raybootstrap.onhost.system.files import make_folder_once, state_root, sync_to_disk, write_private

# A running cluster is recognised by the word `keeper` in its daemon's command line.
PROGRAMS = {
    "keeper": "node.daemon",
    "ray_start": "ray_adapter.start",
    "jobs_entrypoint": "jobs.jobs_entrypoint",
    "controller": "controller.services",
    "helper": "node.helper",
    "supervisor": "executor.process_supervisor",
    "mpi_relay": "executor.mpi_relay",
    "loopback_store": "executor.loopback_store",
    "service": "service.host_service",
    "nvml_sampler": "health.nvml_sampler",
    "trial_forker": "trials.trial_forker",
}
# Lets `python FOLDER NAME` run one of our modules without touching PYTHONPATH.
ENTRY = f"""import importlib, sys
importlib.import_module("raybootstrap.onhost." + {PROGRAMS!r}[sys.argv.pop(1)]).main()
"""


def digest_of(sources: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()[:12]


def install(sources: dict[str, str]) -> Path:
    folder = state_root() / "code" / digest_of(sources)

    def fill(draft: Path) -> None:
        extras = {"__main__.py": ENTRY, "sitecustomize.py": sources["raybootstrap/onhost/stacks/stack_server.py"]}
        for name, text in {**sources, **extras}.items():
            write_private(draft / name, text.encode(), sync=False)
        # Or a power cut would leave empty files under the final name, for good.
        for path in draft.rglob("*"):
            sync_to_disk(path)

    make_folder_once(folder, fill)
    return folder


def light_command(module: str, *arguments: str, code: Path | None = None) -> list[str]:
    """Runs one of our modules that needs only the standard library."""
    return [sys.executable, "-I", "-S", str(code or own_folder()), module, *arguments]


def own_folder() -> Path:
    """Returns the folder of the running code, for a process that was started from the disk."""
    return Path(__file__).parents[3]
