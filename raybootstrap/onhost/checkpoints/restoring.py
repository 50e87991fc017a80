"""Before an attempt: makes the protected files on each of its hosts equal to one whole snapshot."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable, NamedTuple, Sequence

from raybootstrap.core.checkpoints import ahead, authors, drivers, names, namesakes, own_work, resuming
from raybootstrap.core.checkpoints.left_saves import CutSave
from raybootstrap.core.checkpoints.note_reads import NotesRead
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import AttemptRecord, SafeSnapshot
from raybootstrap.core.wording import some_of
from raybootstrap.onhost.checkpoints import claiming, copies, surveying, taking_over, witnesses
from raybootstrap.onhost.checkpoints.disk_room import NO_ROOM
from raybootstrap.onhost.checkpoints.gathering import Damaged, Gatherer
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.known_snapshots import KnownSnapshots
from raybootstrap.onhost.checkpoints.making_room import RoomMaker
from raybootstrap.onhost.checkpoints.placer import Placer
from raybootstrap.onhost.checkpoints.placing import Placed
from raybootstrap.onhost.checkpoints.surveying import Survey
from raybootstrap.onhost.checkpoints.taking_over import Predecessor
from raybootstrap.onhost.checkpoints.watched_notes import WatchedNotes
from raybootstrap.onhost.transfer import sharing


class HoldersAway(Exception):
    def __init__(self, hosts: Sequence[str]) -> None:
        super().__init__(fold(hosts))
        self.hosts = hosts


class CannotResume(Exception):
    """The job has saved, and would start from nothing or from a mixture."""


class Restored(NamedTuple):
    # Its files are by the hosts that have taken their writers' ranks.
    manifest: Manifest | None
    # The whole snapshots that were found, the oldest first.
    whole: list[Manifest]
    listings: dict[str, Listing]
    # Why it is not the newest save, if it is not.
    setback: str
    has_set_aside: bool
    # By host: the ids of its copies.
    copies: dict[str, set[str]]
    # Why it may not be as the script needs it.
    doubt: str = ""
    # Whether later snapshots have been given up, for want of a note that the script reads.
    has_passed_over: bool = False


class _Plan(NamedTuple):
    choice: resuming.Choice
    # As the hosts are to get it.
    manifest: Manifest | None
    notes_ahead: set[str]
    # The ids of the files that some host can supply.
    available: set[str]


class Restorer:
    def __init__(self, holders: Holders, say: Callable[[str], None]) -> None:
        """Raises Failure if one of the attempt's hosts does not answer. Any other host is passed over."""
        self._holders, self._hosts, self._protected, self._say = holders, holders.hosts, holders.protected, say
        outcomes = self._hosts.call_each(holders.answering, surveying.survey, protected=self._protected)
        self._surveys: dict[str, Survey] = outcomes.values
        groups, troubles = sharing.groups(self._hosts, {host: survey["path"] for host, survey in self._surveys.items()})
        troubles = [trouble for trouble in troubles if trouble.code == "host-unreachable"]
        if needed := [found for found in [*outcomes.findings, *troubles] if set(found.hosts) & set(holders.ranks)]:
            raise Failure(*needed)
        if silent := [host for host in holders.ranks if host not in self._surveys]:
            raise Failure(error("host-unreachable", silent, "It has fallen silent.", "Check that it is up."))
        # A folder that takes no mark takes no checkpoint either, so it does not matter who shares it.
        holders.groups = [*groups, *([host] for host in self._surveys if not any(host in group for group in groups))]
        for group in groups:
            self._surveys.update(witnesses.by_the_best({host: self._surveys[host] for host in group}))
        holders.is_on_remote_disk = [survey["is_remote"] for survey in self._surveys.values()] == [True]
        # Whether an earlier attempt may have left anything to restore or to set aside.
        self.has_history = any(survey["snapshots"] or survey["ownership"] for survey in self._surveys.values())
        records = [record for survey in self._surveys.values() if (record := survey["ownership"])]
        # Whether an attempt of this very job has got past its restore.
        self.has_begun = any(record["order"] and record["job"] == self._protected["job"] for record in records)
        self._is_shared_cwd = self._protected["is_borrowed"] and self._counts_as_shared(groups)
        self._placer = Placer(holders, self._surveys)
        self._gatherer = Gatherer(holders, self._surveys, say)

    def restore(
        self,
        order: tuple[int, ...],
        recorded: SafeSnapshot | None,
        attempts: Sequence[AttemptRecord],
        history: Sequence[witnesses.PastAttempt],
        is_driver: bool,
        predecessor: Predecessor | None = None,
    ) -> Restored:
        """Chooses a snapshot, and puts its files in place on the attempt's hosts.

        `attempts` are the job's own earlier ones. Raises HoldersAway and CannotResume before it changes anything.
        """
        if away := witnesses.missing(self._surveys, history):
            raise HoldersAway(away)
        self._holders.is_over_quota = any(past.had_no_room for past in history)
        if predecessor and not recorded and taking_over.is_due(predecessor, self._surveys):
            self._take_over(predecessor, is_driver)
        read = NotesRead(attempts)
        since = max(predecessor.last_void_order if predecessor else (), read.void_until(order))
        known = KnownSnapshots(self._holders, self._surveys, recorded, since)
        if obstacle := known.follow_the_user(order, history, is_driver, self._is_shared_cwd):
            raise CannotResume(obstacle)
        if self._is_shared_cwd:
            self._pool_claims()
        plan = self._gather(known, read, attempts, is_driver)
        manifest, choice = plan.manifest, plan.choice
        self._adopt_changes(known)
        place = partial(
            self._placer.place, manifest=manifest, notes_ahead=plan.notes_ahead, read=read.to_clear(manifest)
        )
        placed = self._hosts.each(self._holders.writers, place).or_raise()
        self._report(placed)
        if attempts:
            self._note_left_behind(order, attempts[-1], choice.manifest, plan.available)
        if manifest and (remembered := namesakes.to_remember(manifest.files)):
            self._keep_record(Manifest((*order, 0), manifest.saved, [], remembered))
        # Only the snapshot that the job resumes from is stored anew, with the edits.
        kept = [edited if edited is choice.manifest else found for edited, found in zip(known.edited, known.stored)]
        whole = [found for found in kept if all(file.id in plan.available for file in found.needed)]
        set_aside = [name for outcome in placed.values() for name in outcome["set_aside"]]
        listings = self._placer.begin(order, known.since, placed, manifest.files if manifest else [])
        has_lost_weights = bool(choice.why) or any(map(names.is_checkpoint, set_aside))
        watched = WatchedNotes(self._holders, read, self._is_shared_cwd, self._was_there)
        watched.begin(choice.manifest, listings, has_lost_weights)
        return Restored(
            manifest=manifest and choice.manifest and read.as_before(manifest, choice.manifest),
            whole=[found for found in whole[::-1] if found.order not in choice.passed_over],
            listings=listings,
            setback=choice.why,
            has_set_aside=bool(set_aside),
            copies=self._gatherer.copies(),
            doubt=read.doubt(choice.manifest, plan.available),
            has_passed_over=bool(choice.passed_over),
        )

    def _gather(
        self, known: KnownSnapshots, read: NotesRead, attempts: Sequence[AttemptRecord], is_driver: bool
    ) -> _Plan:
        """Chooses a snapshot, and brings its files to the hosts."""
        manifests, attempts = known.edited, [attempt for attempt in attempts if not attempt.notes_read]
        self._gatherer.ask_what_is_held([*manifests, *known.stored])
        # Each round that does not end it leaves out a copy, which was damaged or has made room.
        while True:
            available = {file.id for manifest in manifests for file in manifest.files if file.target}.union(
                *self._gatherer.held.values()
            )
            choice = resuming.choose(manifests, available, self._surveys, known.recorded, attempts)
            if choice.waits_for:
                raise HoldersAway(choice.waits_for)
            if choice.is_hopeless:
                raise CannotResume(choice.why)
            choice = read.heeded(choice, manifests, available)
            self._refuse_if_in_doubt(choice.manifest)
            notes_ahead = self._placer.notes_ahead_of(choice.manifest) if self.has_history else set()
            if self._is_shared_cwd and not is_driver:
                notes_ahead = {name for name in notes_ahead if not ahead.is_a_table_of_results(name)}
            chosen = choice.manifest and known.with_notes_back(choice.manifest, notes_ahead, available)
            manifest = self._as_inherited(chosen and read.as_needed(chosen, available), manifests, available, is_driver)
            try:
                gathered = self._hosts.each(self._holders.writers, partial(self._gatherer.gather, manifest=manifest))
            except Damaged:
                continue
            if manifest and self._make_room(gathered.failures, manifests, manifest):
                self._gatherer.ask_what_is_held([*manifests, *known.stored])
                continue
            gathered.or_raise()
            return _Plan(choice, manifest, notes_ahead, available)

    def _was_there(self, name: str) -> bool:
        return any(name in self._placer.ownership(host)["before"] for host in self._holders.writers)

    def _take_over(self, predecessor: Predecessor, is_driver: bool) -> None:
        away = taking_over.absences(self._holders, self._surveys, predecessor, is_driver)
        if away.awaited:
            raise HoldersAway(away.awaited)
        if away.passed_over:
            self._say(
                f"the job goes on without whatever the earlier one saved on {fold(away.passed_over)}, which is away"
            )
        try:
            self.has_history |= taking_over.take_over(self._holders, self._surveys, predecessor, is_driver)
        except CutSave as fault:
            raise CannotResume(
                f"the earlier job ended in the middle of a save: {fault}. Repair or delete that save, and resubmit"
            ) from None

    def _adopt_changes(self, known: KnownSnapshots) -> None:
        for line in known.log_lines:
            self._say(line)
        for host, name in known.disregarded:
            self._placer.ownership(host)["before"].pop(name, None)
        if not (amended := known.amended):
            return
        # What the hosts were given may now have no other copy, so it is set aside and not deleted.
        kept = {(file.name, file.size, file.mtime_ns) for file in amended.files}
        for record in filter(None, (survey["ownership"] for survey in self._surveys.values())):
            record["given"] = {name: row for name, row in record["given"].items() if (name, *row[:2]) in kept}
        if amended.needed:
            self._hosts.each(self._surveys, partial(self._holders.send_manifest, manifest=amended)).or_raise()

    def _counts_as_shared(self, groups: Sequence[Sequence[str]]) -> bool:
        """The first attempt decides, since the claims of a job in a local folder cover only some of its files."""
        surveys = self._surveys.values()
        if self.has_history:
            return any(survey["claims"] is not None for survey in surveys)
        return any(len(group) > 1 for group in groups) or any(survey["is_remote"] for survey in surveys)

    def _pool_claims(self) -> None:
        claims = list(dict.fromkeys(name for survey in self._surveys.values() for name in survey["claims"] or ()))
        told = self._hosts.call_each(self._surveys, claiming.begin_journal, protected=self._protected, claims=claims)
        if failures := [failure for host, failure in told.failures.items() if host in self._holders.ranks]:
            raise failures[0]

    def _refuse_if_in_doubt(self, manifest: Manifest | None) -> None:
        for survey in (self._surveys[host] for host in self._holders.ranks):
            files = manifest.files if manifest else ()
            if name := authors.first_obstacle(survey["doubtful"], survey["others_weights"], files):
                raise CannotResume(authors.in_words(name, survey["other_job"]))

    def _note_left_behind(
        self, order: Sequence[int], last: AttemptRecord, manifest: Manifest | None, available: set[str]
    ) -> None:
        files = [file for file in manifest.files if file.id not in available] if manifest else []
        hosts = list(dict.fromkeys([*last.hosts, *(manifest.hosts if manifest else ())]))
        self._keep_record(Manifest((*order[:-1], last.number), last.started, hosts, files))

    def _keep_record(self, record: Manifest) -> None:
        """Stores it for `fetch`, beyond the job's end. A host that misses it has others to go by."""
        self._hosts.call_each(
            self._surveys, copies.add_left_behind, protected=self._protected, manifest=record.to_json()
        )

    def _as_inherited(
        self, chosen: Manifest | None, manifests: Sequence[Manifest], available: set[str], is_driver: bool
    ) -> Manifest | None:
        if not chosen:
            return None
        holders, manifest = self._holders, resuming.with_available_logs(chosen, manifests, available)
        manifest = manifest if is_driver or holders.is_on_shared_storage else own_work.kept_to_its_host(manifest)
        heirs = resuming.heirs(manifest.hosts, holders.ranks, keeps_names=is_driver)
        writers = {host: holders.group_of(heir)[0] for host, heir in heirs.items()}
        files = [file for file in manifest.files if file.id in available]
        files = drivers.to_restore(files, manifest) if is_driver else files
        if is_driver and (shard := drivers.ambiguous_shard(files, holders.ranks)):
            raise CannotResume(
                f"{shard.writer} is away, and its {shard.name} differs from other hosts', so an actor could load "
                "the wrong one. Put the global rank in that name, or run `resubmit --in-place` once the host is back"
            )
        return resuming.by_heirs(replace(manifest, files=files), holders.ranks, writers)

    def _make_room(self, failures: dict[str, Failure], manifests: Sequence[Manifest], chosen: Manifest) -> bool:
        """Drops copies on the hosts that had no room. Returns whether any went."""
        if not failures or any(failure.findings[0].code != NO_ROOM for failure in failures.values()):
            return False
        stores = {host: survey["store"] for host, survey in self._surveys.items()}
        maker, has_dropped = RoomMaker(self._holders, stores, manifests, chosen), False
        for host in failures:
            if count := maker.make_room(host, self._gatherer.due_bytes[host]):
                self._say(f"{host} dropped {count:,} of its copies, to make room for the job's snapshot")
                has_dropped = True
        return has_dropped

    def _report(self, placed: dict[str, Placed]) -> None:
        for host, outcome in placed.items():
            if files := sorted(outcome["set_aside"]):
                listed = some_of(files)
                self._say(f"set aside on {host}, as no part of a whole save: {listed}. See {outcome['set_aside_in']}")
        for host, outcome in placed.items():
            if ruined := outcome["ruined"]:
                raise CannotResume(
                    f"a save that was cut short has written over {ruined[0]} on {host}, from before the job"
                )
