"""Ray, in a folder beside an image that has none. `bundled_ray.py` keeps its packages apart from the image's."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any, TypedDict

from raybootstrap.core.names import image_folder
from raybootstrap.onhost.facts import pythons
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import write_private

SCRIPT = "sitecustomize.py"


class RayOverlay(TypedDict):
    """`model.containers.RayOverlay` explains the fields."""

    folder: str
    is_laid: bool
    python: str
    machine: str
    glibc: str


def search(env: dict[str, str], wanted: str | None) -> tuple[list[pythons.PythonFacts], RayOverlay | None]:
    """Finds the image's Pythons and, if none has Ray, the overlay that it needs. One that is laid is added to `env`."""
    found = pythons.search(env, wanted, None, in_home=False)
    usable = [python for python in found if python["version"]]
    if not usable or any(python["ray"] for python in usable):
        return found, None
    python = next((python for python in usable if python["torch"]), usable[0])
    version, machine = str(python["version"]).rpartition(".")[0], os.uname().machine
    glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    folder = Path.home() / image_folder(f"ray-for-{version}-{machine}-{glibc}")
    if is_laid := (folder / SCRIPT).exists():
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
        env["PATH"] = f"{env.get('PATH', os.defpath)}:{folder}/packages/bin"
        found = pythons.search(env, python["path"], None)
    return found, RayOverlay(folder=str(folder), is_laid=is_laid, python=version, machine=machine, glibc=glibc)


@operation(600)
def finish(session: Session, *, folder: str) -> None:
    """Completes an overlay whose `packages` has arrived. The script comes last, since it marks the folder whole."""
    if not os.path.lexists(link := Path(folder, "ray")):
        link.symlink_to("packages/ray")
    os.sync()
    name = f"{__package__}.bundled_ray"
    loader: Any = getattr(importlib.util.find_spec(name), "loader", None)
    write_private(Path(folder, SCRIPT), loader.get_source(name))
