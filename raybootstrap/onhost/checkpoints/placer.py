"""In a restore: has each host clear its folder, put its share of the snapshot there, and record whose the files are."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Mapping, Sequence

from raybootstrap.core.checkpoints import ahead, resuming
from raybootstrap.core.checkpoints.ownership import Ownership, latest
from raybootstrap.core.checkpoints.samples import Listing, Stamp, listing_of
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.onhost.checkpoints import over_quota, placing, surveying
from raybootstrap.onhost.checkpoints.holders import Holders, batches
from raybootstrap.onhost.checkpoints.placing import Placed
from raybootstrap.onhost.checkpoints.surveying import Survey


class Placer:
    def __init__(self, holders: Holders, surveys: Mapping[str, Survey]) -> None:
        self._holders, self._hosts, self._protected = holders, holders.hosts, holders.protected
        self._surveys = surveys

    def notes_ahead_of(self, manifest: Manifest | None) -> set[str]:
        """Names the job's markers, notes and lists that came after work which the snapshot lacks."""

        def ask(host: str) -> dict[str, dict[str, Any]]:
            before = self.ownership(host)["before"]
            return self._hosts.call(host, placing.notes_and_work, protected=self._protected, before=before)

        answers = self._hosts.each(self._holders.writers, ask).or_raise().values()
        notes, work = ([listing_of(answer[kind]) for answer in answers] for kind in ("notes", "work"))
        return ahead.notes_ahead(notes, work, manifest.files if manifest else ())

    def place(
        self, host: str, manifest: Manifest | None, notes_ahead: Collection[str], read: Collection[str]
    ) -> Placed:
        files = manifest.files if manifest else []
        share, ownership = resuming.share_of(host, files), self.ownership(host)
        # Other hosts' older saves and logs may stay, if they are here.
        others = [file for file in files if not file.is_needed and file.writer != host]
        here = self._holders.select(host, placing.in_place, others)
        staying = [file.name for file in [*share, *(file for file in others if file.id in here)]]
        # What a user wrote, and the snapshot has taken in, is the job's from now on.
        before = ownership["before"]
        taken_in = [file.name for file in share if tuple(before.get(file.name, ())[:2]) == (file.size, file.mtime_ns)]
        for name in [*taken_in, *self._surveys[host]["changes"]["edits"].keys() & set(staying)]:
            before.pop(name, None)
        sizes = {file.name: file.size for file in share if file.name in notes_ahead}
        outcome = self._hosts.call(
            host,
            placing.clear,
            protected=self._protected,
            staying=staying,
            ownership=ownership,
            notes_ahead={name: sizes.get(name, 0) for name in notes_ahead},
            read=list(read),
        )
        outcome["given"] = _only(ownership["given"], staying)
        parts = list(batches(share)) or [[]]
        for part in parts:
            placed = self._hosts.call(
                host,
                placing.put_in_place,
                protected=self._protected,
                files=part,
                before=_only(ownership["before"], (file.name for file in part)),
                given=_only(ownership["given"], (file.name for file in part)),
                set_aside_in=outcome["set_aside_in"],
                is_last=part is parts[-1],
            )
            outcome["set_aside"] += placed["set_aside"]
            outcome["given"].update(_as_listing(placed["given"], part))
        if self._holders.is_over_quota:
            aside, size = outcome["set_aside_in"], sum(file.size for file in share if file.is_needed)
            outcome["set_aside_in"] = self._hosts.call(
                host, over_quota.move_home, protected=self._protected, aside=aside, save_bytes=size
            )
        return outcome

    def ownership(self, host: str) -> Ownership:
        known = [record for member in self._holders.group_of(host) if (record := self._surveys[member]["ownership"])]
        if not known:
            known = [self._hosts.call(host, surveying.disown, protected=self._protected)]
            self._surveys[host]["ownership"] = known[0]
        return latest(known)

    def begin(
        self, order: Sequence[int], since: Sequence[int], placed: dict[str, Placed], files: list[SavedFile]
    ) -> dict[str, Listing]:
        writer_of = {host: writer for writer in placed for host in self._holders.group_of(writer)}

        def ask(host: str) -> Listing:
            writer = writer_of[host]
            # Of two files of one name, the one in its share comes last.
            here = {file.name: file for file in [*files, *resuming.share_of(writer, files)]}
            replicas = (file for file in here.values() if file.writer != writer)
            rows = self._hosts.call(
                host,
                surveying.begin,
                protected=self._protected,
                order=list(order),
                since=list(since),
                before=self.ownership(writer)["before"],
                given=placed[writer]["given"],
                replicas={file.name: [file.writer, file.size, file.mtime_ns] for file in replicas},
                is_shared=self._holders.is_shared(writer),
            )
            return _as_listing(rows, files)

        return self._hosts.each(writer_of, ask).or_raise()


def _only(rows: dict[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    return {name: rows[name] for name in wanted if name in rows}


def _as_listing(rows: dict[str, Any], files: Iterable[SavedFile]) -> Listing:
    """Uses up `rows`. What they have in common with the files takes memory only once."""
    listing = {}
    for file in files:
        if rows.get(file.name) == list(file[1:5]):
            listing[file.name] = Stamp(*file[1:5])
            del rows[file.name]
    return {**listing, **listing_of(rows)}
