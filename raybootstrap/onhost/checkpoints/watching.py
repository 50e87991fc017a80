"""Samples the hosts of a running attempt, and hands each save to the committer."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Callable, Mapping, Sequence

from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.going_on import Signs
from raybootstrap.core.checkpoints.job_tracker import JobTracker
from raybootstrap.core.checkpoints.samples import Listing, ProcessSigns, Sample, listing_of, merged
from raybootstrap.onhost.checkpoints import sampling
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.checkpoints.sampling import Report

SHORTEST_PAUSE, EARLY_PAUSE, LONGEST_PAUSE = 0.1, 0.25, 1.0
# Until then it looks often, so that it sees from the first whether saves follow each other closely.
EARLY_SECONDS = 120
# The pause is a share of the time since the last change, and many times what a sample costs a host.
QUIET_SHARE, IDLE_COST_FACTOR, SAVE_COST_FACTOR = 0.2, 30, 3


class Watcher:
    def __init__(
        self,
        holders: Holders,
        tracker: JobTracker,
        listings: Mapping[str, Listing],
        signs: Callable[[], Signs],
        clock: Callable[[], float],
        needs_every_host: bool = True,
    ) -> None:
        """`listings` is by host, as the attempt begins. `signs` has those that the controller sees."""
        self._holders, self.tracker, self._signs, self._clock = holders, tracker, signs, clock
        self._needs_every_host = needs_every_host
        self._listings, self._states = dict(listings), dict.fromkeys(listings, "")
        self._claims: defaultdict[str, set[str]] = defaultdict(set)
        self._started = clock()
        self.pause = EARLY_PAUSE
        self._costs: deque[float] = deque(maxlen=3)
        self.reports: dict[str, Report] = {}

    def add_host(self, host: str, listing: Listing) -> None:
        self._listings[host], self._states[host] = listing, ""

    def step(self) -> list[Candidate]:
        """Returns the candidates that this sample proves. Raises Failure if a host does not answer."""
        is_in_a_save = self.tracker.is_in_a_save
        wants_signs = is_in_a_save or self.tracker.needs_counts(self._clock())
        samples, processes = self._sample(wants_signs)
        now, signs = self._clock(), self._signs()._replace(processes=processes)
        proven = self.tracker.observe(now, samples, signs if is_in_a_save else signs._replace(processes=()))
        if wants_signs:
            self.tracker.meetings.note_signs(now, signs)
        self.pause = self._next_pause()
        return proven

    def conclude(self, has_exited: bool, was_stopped: bool) -> Candidate | None:
        samples, _ = self._sample(self.tracker.is_in_a_save)
        return self.tracker.conclude(self._clock(), samples, has_exited=has_exited, was_stopped=was_stopped)

    def _sample(self, wants_signs: bool) -> tuple[dict[str, Sample], Sequence[ProcessSigns]]:
        holders = self._holders
        answering = set(holders.answering)
        # A driver goes on without a host that it has lost.
        hosts = [host for host in holders.ranks if self._needs_every_host or host in answering]

        def ask(host: str) -> Report:
            # Hosts that share the folder must agree on which files are the job's.
            known = self._claims[host]
            others = (self._claims[member] for member in holders.group_of(host) if member != host)
            return holders.hosts.call(
                host,
                sampling.sample,
                protected=holders.protected,
                since=self._states[host],
                wants_signs=wants_signs,
                has_trained=self.tracker.notes.has_trained,
                known_claims=len(known),
                claims=list({name for claims in others for name in claims - known}),
            )

        self.reports = holders.hosts.each(hosts, ask).or_raise()
        by_host = {host: self._apply(host, report) for host, report in self.reports.items()}
        groups = {
            writer: [by_host[host] for host in holders.group_of(writer) if host in by_host]
            for writer in holders.writers
        }
        processes = [ProcessSigns(*row) for report in self.reports.values() for row in report["processes"]]
        return {writer: merged(group) for writer, group in groups.items() if group}, processes

    def _apply(self, host: str, report: Report) -> Sample:
        self._claims[host].update(report["claims"])
        has_gap = report["is_everything"] and bool(self._states[host])
        if report["state"] != self._states[host]:
            listing = {} if report["is_everything"] else dict(self._listings[host])
            listing.update(listing_of(report["changed"]))
            for name in report["gone"]:
                listing.pop(name, None)
            self._listings[host], self._states[host] = listing, report["state"]
            report["changed"] = {}
        return Sample(
            self._listings[host],
            report["now_ns"],
            being_written=set(report["being_written"]),
            growing=set(report["growing"]),
            torn=set(report["torn"]),
            whole=set(report["whole"]),
            blank=set(report["blank"]),
            times_written=report["times_written"],
            has_gap=has_gap,
            steps=[(time_ns, count) for time_ns, count in report["steps"]],
            pointers=report["pointers"],
        )

    def _next_pause(self) -> float:
        self._costs.append(max((report["seconds"] for report in self.reports.values()), default=0))
        # One slow sample says that a host was busy, and not that its folder is large.
        now, cost = self._clock(), min(self._costs)
        longest = EARLY_PAUSE if now - self._started < EARLY_SECONDS else LONGEST_PAUSE
        by_pace = min(longest, max(SHORTEST_PAUSE, QUIET_SHARE * (now - self.tracker.quiet_since)))
        return max(by_pace, cost * (SAVE_COST_FACTOR if self.tracker.is_in_a_save else IDLE_COST_FACTOR))
