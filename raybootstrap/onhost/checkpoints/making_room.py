"""Drops a host's copies so that a restore fits on its disk. The only whole copy of a needed file always stays."""

from __future__ import annotations

from typing import Collection, Iterator, Mapping, Sequence, TypedDict

from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.onhost.checkpoints import copies, disk_room
from raybootstrap.onhost.checkpoints.folder import Protected, ProtectedFolder
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.system.files import list_dir, unshared_bytes
from raybootstrap.onhost.transfer import room, sharing


class Usage(TypedDict):
    # Of the disk that the job saves to.
    free_bytes: int
    # By id: how much of that disk dropping each copy would free.
    copies: dict[str, int]


@operation(300, is_long=True)
def usage(session: Session, *, protected: Protected) -> Usage:
    folder = ProtectedFolder(session, protected)
    present = list_dir(folder.store.copies)
    sizes = unshared_bytes(folder.store.copies, present) if present and disk_room.is_one_disk(folder) else {}
    return Usage(free_bytes=room.free_bytes(folder.nearest_folder) or 0, copies=sizes)


class RoomMaker:
    """Drops copies. Use it for one host at a time, or two could each drop a copy because the other has it."""

    def __init__(
        self, holders: Holders, stores: Mapping[str, str], manifests: Sequence[Manifest], chosen: Manifest
    ) -> None:
        """`stores` has the folder of each host's copies. `chosen` is being restored, and `manifests` are all."""
        self._holders, self._stores = holders, stores
        self._files = {file.id: file for manifest in manifests for file in manifest.files}
        self._needed = {file.id for manifest in manifests for file in manifest.needed}
        self._chosen = {file.id for file in chosen.needed}

    def make_room(self, host: str, size: int) -> int:
        """Returns how many copies it dropped so that `size` bytes fit. It drops none if they still would not."""
        hosts, protected = self._holders.hosts, self._holders.protected
        found = hosts.call(host, usage, protected=protected)
        missing, dropped = size - found["free_bytes"], []
        for identity in self._expendable(host, found["copies"]) if missing > 0 else ():
            dropped.append(identity)
            missing -= found["copies"][identity]
            if missing <= 0:
                hosts.call(host, copies.discard, protected=protected, ids=dropped)
                return len(dropped)
        return 0

    def _expendable(self, host: str, ids: Collection[str]) -> Iterator[str]:
        """Yields the copies that may go, beginning with those that would be missed least."""
        yield from (identity for identity in ids if identity not in self._files)
        files = sorted((self._files[identity] for identity in ids if identity in self._files), key=_age)
        unneeded = [file for file in files if file.id not in self._needed]
        fallback = [file for file in files if file.id in self._needed and file.id not in self._chosen]
        chosen = [file for file in files if file.id in self._chosen]
        others, doubled = self._hosts_with_other_stores(host), set()
        for tier in (unneeded, fallback, chosen):
            doubled |= self._whole_on(others, tier)
            yield from (file.id for file in tier if file.id in doubled)
        yield from (file.id for file in unneeded if file.id not in doubled)

    def _hosts_with_other_stores(self, host: str) -> list[str]:
        """Lists one host for each other home. A host that shares this one's home has the very same copies."""
        groups, _ = sharing.groups(self._holders.hosts, self._stores)
        is_known = any(host in group for group in groups)
        return [group[0] for group in groups if is_known and host not in group]

    def _whole_on(self, hosts: Sequence[str], files: Sequence[SavedFile]) -> set[str]:
        whole: set[str] = set()
        for host in hosts:
            with ignoring(Failure, because="its copies then do not count"):
                whole |= self._holders.select(host, copies.verify, [file for file in files if file.id not in whole])
        return whole


def _age(file: SavedFile) -> tuple[int, str]:
    return file.save, file.name
