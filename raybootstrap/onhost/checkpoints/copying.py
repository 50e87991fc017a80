"""Brings each file of the newest snapshot to a second host. Snapshots that were superseded meanwhile are skipped."""

from __future__ import annotations

from typing import Callable, Sequence

from raybootstrap.core.checkpoints import resuming
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.onhost.checkpoints import sending
from raybootstrap.onhost.checkpoints.disk_room import NO_ROOM
from raybootstrap.onhost.checkpoints.holders import Holders, Ledger, batches

# A host that could not take copies is passed over for this long.
REST_SECONDS, RETRY_SECONDS = 5, 1
# Older saves and logs go in batches, between which a newer save can go first.
BATCH_BYTES = 1 << 28


class Copier:
    def __init__(
        self, holders: Holders, ledger: Ledger, say: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._holders, self._ledger, self._say, self._clock = holders, ledger, say, clock
        self._rests_until: dict[str, float] = {}
        self._finished: Manifest | None = None
        self._stuck_on: Manifest | None = None
        self._retry_at = 0.0
        # Why the newest snapshot is not on two hosts, if copying it has failed, and whether that was for room.
        self.trouble, self.lacks_room = "", False

    def step(self) -> bool:
        """Makes one round of copies. Returns whether it got any further."""
        ledger = self._ledger
        with ledger.lock:
            manifest = ledger.being_copied = ledger.current
        try:
            if not manifest or (manifest is self._stuck_on and self._clock() < self._retry_at):
                return False
            if self._work_on(manifest):
                return True
            self._stuck_on, self._retry_at = manifest, self._clock() + RETRY_SECONDS
            return False
        finally:
            ledger.being_copied = None

    def look_again(self) -> None:
        """Makes the next step count the copies again, after hosts have joined or dropped some."""
        self._finished = None

    def _work_on(self, manifest: Manifest) -> bool:
        if manifest is self._finished:
            return False
        ledger = self._ledger
        counts = ledger.count_holders(manifest.files)
        single = [file for file in manifest.files if counts[file.id] == 1 and not self._holders.is_alone]
        if self._holders.is_on_shared_storage:
            # Other logs never have to be taken back.
            single = [file for file in single if file.is_needed or file.name in manifest.notes]
        needed = [file for file in single if file.is_needed]
        has_copied = bool(needed) and self._copy(needed)
        is_news = ledger.check(manifest)
        if is_news and not self._holders.is_alone and not self._holders.is_on_shared_storage:
            self._say(f"{resuming.headline(manifest)} is copied, and would outlive the loss of a host")
        if ledger.is_safe(manifest):
            self.trouble, self.lacks_room = "", False
        if not single:
            self._finished = manifest
        if needed or is_news:
            return has_copied or is_news
        return self._copy(_first_batch(single), is_needed=False)

    def _copy(self, files: Sequence[SavedFile], is_needed: bool = True) -> bool:
        answering, by_sender = self._holders.answering, self._ledger.by_holder(files)
        takers = {sender: taker for sender in by_sender if sender in answering and (taker := self._taker(sender))}
        outcomes = self._holders.hosts.each(
            takers, lambda sender: self._send(sender, takers[sender], by_sender[sender])
        )
        for sender, failure in outcomes.failures.items():
            finding = failure.findings[0]
            self._rests_until[takers[sender]] = self._clock() + REST_SECONDS
            if is_needed:
                self.trouble = str(finding)
                # The first refusal makes that host drop what it can spare.
                self.lacks_room = finding.code == NO_ROOM and takers[sender] in self._ledger.wanted_room
            if is_needed and finding.code == NO_ROOM:
                self._ledger.wanted_room[takers[sender]] = sum(file.size for file in by_sender[sender])
        if is_needed and not takers and not self.trouble:
            self.trouble = "no other host answers"
        return bool(outcomes.values)

    def _taker(self, sender: str) -> str | None:
        """Takes the next host in the ring of the ranks, so that each keeps one host's copies, and then any other."""
        holders = self._holders
        after = holders.ranks.index(sender) + 1 if sender in holders.ranks else 0
        ring, answering = [*holders.ranks[after:], *holders.ranks[:after], *holders.others], holders.answering
        rested = (host for host in ring if self._rests_until.get(host, -1) <= self._clock())
        return next((host for host in rested if host != sender and host in answering), None)

    def _send(self, sender: str, taker: str, files: list[SavedFile]) -> None:
        hosts, protected, ledger = self._holders.hosts, self._holders.protected, self._ledger
        if (current := ledger.current) and taker not in ledger.told:
            self._holders.send_manifest(taker, current)
        due_bytes = sum(file.size for file in files)
        for batch in batches(files):
            source = hosts.call(sender, sending.offer, protected=protected, files=batch, gives_way=True)
            spoiled = hosts.call(
                taker,
                sending.take,
                protected=protected,
                files=batch,
                source=source,
                sender=sender,
                save_bytes=ledger.save_bytes(taker),
                due_bytes=due_bytes,
            )
            ledger.note_held(taker, {file.id for file in batch}.difference(spoiled))
            if spoiled:
                ledger.note_dropped(sender, spoiled)
            due_bytes -= sum(file.size for file in batch)
        ledger.wanted_room.pop(taker, None)


def _first_batch(files: Sequence[SavedFile]) -> list[SavedFile]:
    """Takes logs first, and then the latest of the older saves."""
    batch, size = [], 0
    for file in sorted(files, key=lambda file: (file.role != "log", -file.save)):
        if size < BATCH_BYTES:
            batch.append(file)
            size += file.size
    return batch
