"""How much of a disk copies may take. A disk that reports no size has room until a write to it fails."""

from __future__ import annotations

import math

from raybootstrap.onhost.checkpoints.folder import ProtectedFolder
from raybootstrap.onhost.system.files import make_private_dir
from raybootstrap.onhost.transfer import room

# Copies leave the job room for so many of its saves, and beyond that this share of the disk, up to a limit.
SAVES_OF_ROOM, SHARE_OF_DISK, MOST_SPARE_BYTES = 2, 0.02, 1 << 30
NO_ROOM = "no-room-for-copies"


def for_copies(folder: ProtectedFolder, save_bytes: int) -> float:
    """Returns how many more bytes of copies this host may take."""
    disk = room.measure(make_private_dir(folder.store.folder))
    return disk.free - _spare_bytes(disk.total, _needs(folder, save_bytes)) if disk else math.inf


def next_save_fits(folder: ProtectedFolder, save_bytes: int) -> bool:
    free = room.free_bytes(folder.store.folder)
    return free is None or free >= _needs(folder, save_bytes)


def fits_beside_the_job(folder: ProtectedFolder, size: int) -> bool:
    """Whether so many bytes are free on the disk that the job saves to."""
    free = room.free_bytes(folder.nearest_folder)
    return free is None or free >= size


def is_short(free_bytes: int, disk_bytes: int, save_bytes: int) -> bool:
    """Whether a disk has less free than copies must leave."""
    return bool(disk_bytes) and free_bytes < _spare_bytes(disk_bytes, save_bytes)


def is_one_disk(folder: ProtectedFolder) -> bool:
    """Whether the copies are on the disk that the job saves to."""
    return folder.nearest_folder.stat().st_dev == folder.store.folder.stat().st_dev


def _spare_bytes(disk_bytes: int, save_bytes: int) -> int:
    return min(MOST_SPARE_BYTES, int(SHARE_OF_DISK * disk_bytes)) + SAVES_OF_ROOM * save_bytes


def _needs(folder: ProtectedFolder, save_bytes: int) -> int:
    """Says how much of the copies' disk the job's next save takes."""
    return save_bytes if is_one_disk(folder) else 0
