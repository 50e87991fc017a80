"""In a restore: finds out which host has each file, and brings to each host those that it lacks."""

from __future__ import annotations

import time
from functools import partial
from typing import Callable, Mapping, Sequence

from raybootstrap.core.checkpoints import resuming
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.findings import Failure
from raybootstrap.onhost.checkpoints import copies, placing, sending
from raybootstrap.onhost.checkpoints.holders import Holders, batches
from raybootstrap.onhost.checkpoints.surveying import Survey

TRIES, RETRY_SECONDS = 4, 1


class Damaged(Exception):
    """A copy turned out not to be what was saved, so the choice of snapshot must be made again."""


class Gatherer:
    def __init__(self, holders: Holders, surveys: Mapping[str, Survey], say: Callable[[str], None]) -> None:
        """`surveys` has each host that answers."""
        self._holders, self._hosts, self._protected = holders, holders.hosts, holders.protected
        self._surveys, self._say = surveys, say
        # By host: the ids of the files that it can supply, and those of them of which it has no copy.
        self.held: dict[str, set[str]] = {}
        self._originals: dict[str, set[str]] = {}
        self._spoiled: set[str] = set()
        # By host: how much it last had to gather.
        self.due_bytes: dict[str, int] = {}

    def ask_what_is_held(self, manifests: Sequence[Manifest]) -> None:
        files = list({file.id: file for manifest in manifests[::-1] for file in manifest.files}.values())
        answers = self._hosts.each(self._surveys if files else (), partial(self._ask, files=files)).or_raise()
        self.held = {host: kept | originals for host, (kept, originals) in answers.items()}
        self._originals = {host: originals for host, (_, originals) in answers.items()}

    def copies(self) -> dict[str, set[str]]:
        """Maps each host to the ids of its copies. Hosts that share a home have lost a spoiled one together."""
        return {host: ids - self._originals[host] - self._spoiled for host, ids in self.held.items()}

    def gather(self, host: str, manifest: Manifest | None) -> None:
        share = resuming.share_of(host, manifest.files) if manifest else []
        if needed := [file for file in share if file.is_needed]:
            self._fetch(host, needed)
        if rest := [file for file in share if not file.is_needed]:
            try:
                self._fetch(host, rest)
            except (Failure, Damaged) as problem:
                self._say(f"{host} goes without some logs or older checkpoints: {problem}")

    def _fetch(self, host: str, files: list[SavedFile]) -> None:
        """Gathers files on a host from all holders at once. What one of them can't supply is asked of another."""
        due = self._holders.select(host, placing.lacking, files, has_rebooted=self._surveys[host]["has_rebooted"])
        if not due:
            return
        # A file with no hash is held as a hard link, and is linked back.
        copied = (file for file in files if file.sha256 or file.id not in self.held[host])
        self.due_bytes[host] = sum(file.size for file in copied if file.id in due)
        self._hosts.call(host, placing.make_draft, protected=self._protected, size=self.due_bytes[host])
        own = [file for file in files if file.id in due and file.id in self.held[host]]
        due -= self._holders.select(host, placing.gather_own, own)
        self._spoiled |= self.held[host] & due
        self.held[host] -= due
        failed: dict[str, Failure] = {}
        tries = 0
        while lacking := [file for file in files if file.id in due]:
            if lost := [file for file in lacking if not any(file.id in ids for ids in self.held.values())]:
                raise Damaged(f"no whole copy of {lost[0].name} is left")
            others = {holder: ids for holder, ids in self.held.items() if holder not in failed}
            plan = resuming.spread(lacking, others) or resuming.spread(lacking, self.held)
            outcomes = self._hosts.each(plan, partial(self._pull, host, plan, due))
            failed, tries = {**failed, **outcomes.failures}, tries + bool(outcomes.failures)
            if tries >= TRIES:
                raise Failure(*outcomes.findings)
            time.sleep(RETRY_SECONDS * bool(outcomes.failures))

    def _pull(self, host: str, plan: dict[str, list[SavedFile]], due: set[str], sender: str) -> None:
        """Fetches the sender's part of the plan, and takes each file that has arrived out of `due`."""
        for files in batches(plan[sender]):
            # An offer stays open only for a while, so each is made just before it is used.
            source = self._hosts.call(sender, sending.offer, protected=self._protected, files=files, gives_way=False)
            spoiled = self._hosts.call(host, placing.gather_from, protected=self._protected, files=files, source=source)
            due.difference_update({file.id for file in files}.difference(spoiled))
            if spoiled:
                self._spoiled.update(spoiled)
                self.held[sender].difference_update(spoiled)
                self._hosts.call(sender, copies.discard, protected=self._protected, ids=spoiled)

    def _ask(self, host: str, files: Sequence[SavedFile]) -> tuple[set[str], set[str]]:
        found: dict[str, set[str]] = {"copies": set(), "originals": set()}
        for batch in batches(files):
            answer = self._hosts.call(
                host,
                copies.can_supply,
                protected=self._protected,
                files=batch,
                has_rebooted=self._surveys[host]["has_rebooted"],
            )
            # The files' own ids are kept, since the answer's would take as much memory again.
            own_ids = {file.id: file.id for file in batch}
            for kind, ids in answer.items():
                found[kind].update(map(own_ids.__getitem__, ids))
        return found["copies"], found["originals"]
