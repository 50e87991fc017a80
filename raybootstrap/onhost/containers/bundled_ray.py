"""Becomes `sitecustomize` for every Python of the job, beside a folder `packages` that has Ray and all that it needs.

Ray's daemons see that folder alone, since a mix of two sets of packages may not work. Every other process has the
image's packages first, and takes from the bundle only Ray and what the image lacks.
"""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import PathFinder

HERE = os.path.dirname(__file__)
PACKAGES = os.path.join(HERE, "packages")
PARENT = "RAYBOOTSTRAP_RAY_DAEMON_PID"
# An image may also have a Python before 3.10, which runs no daemon of Ray's.
ARGV: list[str] = getattr(sys, "orig_argv", [])


def is_rays_daemon() -> bool:
    if os.environ.pop("RAYBOOTSTRAP_AS_RAY_DAEMON", None):
        return True
    # The dashboard starts its parts so.
    if os.environ.get(PARENT) == str(os.getppid()) and "from multiprocessing." in " ".join(ARGV):
        return True
    script = next((word for word in ARGV[1:3] if word.endswith(".py")), "")
    return os.path.realpath(script).startswith(os.path.realpath(PACKAGES)) and "/workers/" not in script


def run_the_images_own() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(HERE) + 1 :])
    if spec and spec.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


def set_path() -> None:
    if is_rays_daemon():
        os.environ[PARENT] = str(os.getpid())
        images = (*site.getsitepackages(), site.getusersitepackages(), *os.environ["PYTHONPATH"].split(os.pathsep))
        sys.path[:] = [*(entry for entry in sys.path if entry not in images), PACKAGES]
    else:
        # `ray` itself is found first, by a link in this folder.
        sys.path.append(PACKAGES)
        run_the_images_own()


if __name__ == "sitecustomize":
    set_path()
