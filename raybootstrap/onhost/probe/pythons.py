"""Finds the host's Pythons, and what each has installed."""

from __future__ import annotations

import glob
import json
import os
from functools import partial
from typing import TypedDict

from raybootstrap.onhost.system import timeouts

SECONDS = 8
MOST_OFF_PATH = 24
USUAL_PLACES = (
    "~/.venv",
    "~/venv",
    "/opt/venv",
    "/opt/pytorch",
    "/opt/conda",
    "/opt/conda/envs/*",
    "~/.conda/envs/*",
    "~/*conda*",
    "~/*conda*/envs/*",
    "~/m*forge*",
    "~/m*forge*/envs/*",
)
# Reads version files, because importing torch from a cold NFS share can take a minute.
INSPECT = r"""
import sys
sys.path = [entry for entry in sys.path if entry]
import os
def find(name):
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
def read(package, file, *keys):
    spec, values = find(package), {}
    if spec and spec.origin:
        try:
            exec(open(os.path.join(os.path.dirname(spec.origin), file)).read(), values)
        except Exception:
            values = vars(__import__(package))
    return [next((str(values[k]) for k in key.split() if values.get(k)), None) for key in keys]
ray, = read("ray", "_version.py", "version __version__")
torch, cuda = read("torch", "version.py", "__version__", "cuda")
extras = [name for name in ("aiohttp", "aiohttp_cors", "grpc", "opencensus") if ray and not find(name)]
places = [entry + lib for entry in sys.path for lib in ("/nvidia/nccl/lib", "/torch/lib")] + [sys.prefix + "/lib"]
nccl = next(filter(os.path.isfile, (place + "/libnccl.so.2" for place in places)), None)
import json
print("\n" + json.dumps({"path": sys.executable, "version": sys.version.split()[0], "ray": ray, "torch": torch,
                         "torch_cuda": cuda, "missing_ray_extras": extras, "nccl_library": nccl}), flush=True)
os._exit(0)
"""


class PythonFacts(TypedDict):
    path: str
    on_path: bool
    failure: str | None
    version: str | None
    ray: str | None
    torch: str | None
    torch_cuda: str | None
    nccl_library: str | None
    missing_ray_extras: list[str]


def search(env: dict[str, str], wanted: str | None, own_python: str | None) -> list[PythonFacts]:
    """Stops at the first Python on PATH that has Ray; failing that, reports all the usual places."""
    names = [os.path.expanduser(wanted)] if wanted else ["python", "python3"]
    found: list[PythonFacts] = []
    candidates = [which(name, env) for name in names] + ([] if wanted else [own_python])
    for path in dict.fromkeys(filter(None, candidates)):
        found.append(inspect(path, env))
        if found[-1]["ray"]:
            return found
    if not wanted:
        patterns = [os.path.expanduser(f"{place}/bin/python") for place in USUAL_PLACES]
        paths = sorted({path for pattern in patterns for path in glob.glob(pattern)})[:MOST_OFF_PATH]
        answers = timeouts.in_parallel([partial(inspect, path, env) for path in paths], SECONDS * timeouts.BUSY_FACTOR)
        found += [{**python, "on_path": False} for python in answers if python]
    return found


def which(name: str, env: dict[str, str]) -> str | None:
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def inspect(path: str, env: dict[str, str]) -> PythonFacts:
    facts = PythonFacts(
        path=path,
        on_path=True,
        failure=None,
        version=None,
        ray=None,
        torch=None,
        torch_cuda=None,
        nccl_library=None,
        missing_ray_extras=[],
    )
    outcome = timeouts.run([path, "-c", INSPECT], env, SECONDS, longer_if_busy=True)
    if outcome["status"] == 0:
        facts.update(json.loads(outcome["stdout"].splitlines()[-1]))
    else:
        facts["failure"] = outcome["stderr"].strip().rpartition("\n")[2] or f"no answer in {SECONDS} s"
    return facts
