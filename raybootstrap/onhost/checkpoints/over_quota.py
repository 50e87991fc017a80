"""Gives a shared disk back to a job that has run out of quota there. No host can see a user's quota beforehand.

A script may delete its last save to make room for the next. The links that keep that save then take the room, and so
would the cut save that a restart sets aside. From then on both go to the home, as far as it has room.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.checkpoints import disk_room, intake
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.rpc.session import ENDLESS_SECONDS, Session, operation
from raybootstrap.onhost.store import hidden_folders, job_files
from raybootstrap.onhost.system.files import make_private_dir
from raybootstrap.onhost.transfer import trees


@operation(ENDLESS_SECONDS, is_long=True)
def move_home(session: Session, *, protected: Protected, aside: str, save_bytes: int) -> str:
    """Moves all that restarts have set aside on the shared disk. Returns where the folder `aside` is now."""
    folder = ProtectedFolder(session, protected)
    near = folder.beside / (hidden_folders.SET_ASIDE + protected["owner"])
    home = job_files.job_dir(session.cluster, protected["owner"]) / "set-aside"
    for name in hidden_folders.names_in(near):
        # The copy of the whole save comes first.
        room = disk_room.for_copies(folder, save_bytes) - save_bytes
        size = sum(path.stat().st_size for path in _files_in(near / name))
        target = home / name
        while target.exists():
            target = target.with_name(f"{target.name}~")
        if size <= room and _moved(near / name, target) and aside == str(near / name):
            aside = str(target)
    with ignoring(OSError, because="there is none, or it is harmless"):
        if not hidden_folders.names_in(near):
            (near / hidden_folders.IGNORE_FILE).unlink()
            near.rmdir()
    return aside


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def _moved(source: Path, target: Path) -> bool:
    """The home may have a quota too, so the source goes only once all of it has been copied."""
    try:
        make_private_dir(target.parent)
        shutil.copytree(source, target, symlinks=True)
        intake.sync(target, [str(path.relative_to(target)) for path in _files_in(target)])
    except OSError:
        # The log says where the files are.
        trees.remove(target)
        return False
    trees.remove(source)
    return True
