"""What `supervise` should do next, from what the hosts say and for how long they have said it.

A Pulse travels between hosts, so its annotations are evaluated, on Python 3.8 too.
"""

from dataclasses import dataclass, field
from typing import Collection, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from raybootstrap.core.cluster import head_choice
from raybootstrap.core.cluster.head_choice import KnownHead
from raybootstrap.core.cluster.quorum import is_majority, is_quorum
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import LOST_AFTER_SECONDS
from raybootstrap.core.records import LastHead

# A host is left alone this long, for it may be starting, or rejoining by itself.
SETTLE_SECONDS = 5
SILENT_DASHBOARD_SECONDS = 120
# The first few tries of a host come this far apart, and later ones ever further.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, QUICK_TRIES = 15, 1800, 3
# A host that has needed nothing for this long starts afresh.
FORGIVEN_SECONDS = 600


@dataclass(frozen=True)
class LiveJobSummary:
    lost_after: float
    notify: Optional[str] = None
    id: str = ""


@dataclass(frozen=True)
class Pulse:
    """What one host says of itself."""

    last_head: Optional[LastHead] = None
    # Of its Ray node. None if it has no record of one.
    instance: Optional[str] = None
    # Tells one start of that node from the next.
    started: float = 0
    is_running: bool = False
    # Whether its service, or a job's folder, is missing.
    needs_tending: bool = False
    # The head's address, if the host dialled it and got no answer.
    unreachable_head: Optional[str] = None
    # On a head. `alive` is None unless Ray's dashboard answered.
    members: List[str] = field(default_factory=list)
    alive: Optional[List[str]] = None
    # The jobs that recover, and that it has not seen end.
    jobs: List[LiveJobSummary] = field(default_factory=list)
    # The hosts that a fault has cordoned, and of them those whose only fault was to be away.
    faulty: List[str] = field(default_factory=list)
    were_away: List[str] = field(default_factory=list)


class Mandate(NamedTuple):
    """What `up` may do when no person runs it. A person may overrule the hosts that are away, and `supervise` never."""

    # All of the inventory's hosts, those that vote now, and their head.
    listed: Sequence[str]
    voters: Sequence[str]
    head: Optional[str]

    def allows(self, hosts: Collection[str], head: str) -> bool:
        """Whether these hosts may make up the cluster, under a head that is started now."""
        return is_quorum(hosts, self.voters, head) if head == self.head else is_majority(hosts, self.voters)

    def has_lapsed(self, known: Iterable[KnownHead]) -> bool:
        """Whether the cluster that it is for has been taken down, as while `up` waited for the locks."""
        return self.head is not None and head_choice.was_taken_down(known)

    def voters_for(self, hosts: Sequence[str], head: str) -> List[str]:
        return list(self.listed if is_quorum(hosts, self.listed, head) else self.voters)


class Step(NamedTuple):
    # For the log.
    words: str
    # Run `up` on these hosts, with this head. With none, do nothing.
    hosts: Tuple[str, ...] = ()
    head: str = ""
    # The hosts for whose sake it is run.
    due: Tuple[str, ...] = ()
    lost_head: Optional[str] = None


class Supervision:
    def __init__(self, names: Sequence[str], head: str, head_may_move: bool) -> None:
        self._names, self._first_head, self._head_may_move = names, head, head_may_move
        self._has_been_up = False
        # Whether `up` has been run since a head was last seen to work. If that failed, it has left no node.
        self._is_starting = False
        # As of the last decision.
        self.mandate = Mandate(names, names, None)
        # Every host is asked to dial this, so that one which belongs to no cluster just now has a say too.
        self.head_address = ""
        # Since when each thing has been so: at the last decision, and at this one.
        self._before: Dict[Tuple[str, str], float] = {}
        self._since: Dict[Tuple[str, str], float] = {}
        self._now = 0.0
        # By host: how many times in a row it needed `up`, and when it may next have it.
        self._tries: Dict[str, Tuple[int, float]] = {}

    def decide(self, pulses: Mapping[str, Pulse], now: float) -> Step:
        self._before, self._since, self._now = self._since, {}, now
        if not pulses:
            return Step("No host answers. That may be this machine's own network, so nothing is done.")
        known = [KnownHead(pulse.last_head, pulse.is_running) for pulse in pulses.values() if pulse.last_head]
        last = head_choice.newest(known)
        is_in_use = any(pulse.instance or pulse.jobs for pulse in pulses.values())
        if not last or not (is_in_use or (self._has_been_up and self._is_starting)):
            return self._from_cold(pulses)
        head, own = last.head, pulses.get(last.head)
        if head_choice.was_taken_down(known) and not (own and own.is_running):
            return self._from_cold(pulses)
        self._has_been_up, self.head_address = True, last.address
        self.mandate = Mandate(self._names, last.voters or self._names, head)
        lost = [name for name, pulse in pulses.items() if name != head and pulse.unreachable_head == last.address]
        if is_majority(lost, self.mandate.voters):
            return self._without_the_head(pulses, head, lost)
        if not own:
            return Step(f"The head, {head}, does not answer here. Too few hosts have lost it for it to be replaced.")
        is_head = own.is_running and own.last_head is not None and own.last_head.epoch == last.epoch
        if not is_head or (own.alive is None and self._lasted("silent", head) > SILENT_DASHBOARD_SECONDS):
            # No host can reach a head that does not run, so that says nothing of their links.
            in_touch = {name: pulse for name, pulse in pulses.items() if name not in lost or not own.is_running}
            return self._restart_the_head(in_touch, head)
        self._is_starting = False
        unwell = [name for name, pulse in pulses.items() if name not in lost and _needs_up(name, pulse, own)]
        if due := [name for name in unwell if self._lasted("unwell", name) >= SETTLE_SECONDS]:
            return self._up(f"Taking back {fold(due)}.", pulses, due, head)
        away = [name for name in self._names if name not in pulses]
        words = f"{len(pulses) - len(unwell) - len(lost)} hosts are up"
        words += f"; {fold(lost)} can't reach the head" if lost else ""
        return Step(words + (f"; {fold(away)} does not answer." if away else "."))

    def note_try(self, hosts: Sequence[str], now: float) -> None:
        """Counts a try, whether it worked or not: a host that comes back and falls over again is as bad."""
        self._is_starting = True
        for host in hosts:
            count, not_before = self._tries.get(host, (0, float("-inf")))
            count = min(count + 1, 12) if now - not_before < FORGIVEN_SECONDS else 1
            pause = min(FIRST_PAUSE_SECONDS * 2 ** max(0, count - QUICK_TRIES), LONGEST_PAUSE_SECONDS)
            self._tries[host] = count, now + pause

    def _lasted(self, what: str, host: str) -> float:
        return self._now - self._since.setdefault((what, host), self._before.get((what, host), self._now))

    def _restart_the_head(self, pulses: Mapping[str, Pulse], head: str) -> Step:
        words = f"Ray has failed on the head, {head}."
        if not self.mandate.allows(pulses, head):
            return Step(f"{words} Too few hosts are in touch with it to start it again.", lost_head=head)
        if self._lasted("dead", head) < SETTLE_SECONDS:
            return Step(words)
        return self._up(f"{words} Starting it again.", pulses, [head], head)._replace(lost_head=head)

    def _without_the_head(self, pulses: Mapping[str, Pulse], head: str, lost: List[str]) -> Step:
        """Waits as long as for any lost host. The new head's service then sees to it that the old ranks are gone."""
        limits = [job.lost_after for pulse in pulses.values() for job in pulse.jobs]
        if self._lasted("lost", head) < max(limits, default=LOST_AFTER_SECONDS):
            return Step(f"{fold(lost)} can't reach the head, {head}.")
        if not self._head_may_move:
            return Step(f"The head, {head}, is lost, and the inventory fixes it. Waiting for it.", lost_head=head)
        heir = min(lost, key=self._is_resting)
        others = {name: pulse for name, pulse in pulses.items() if name != head}
        step = self._up(f"The head, {head}, is lost. Moving it to {heir}.", others, [heir], heir)
        return step._replace(lost_head=head)

    def _from_cold(self, pulses: Mapping[str, Pulse]) -> Step:
        if self._has_been_up:
            return Step("The cluster was taken down. It is watched again after the next `up`.")
        head = self._first_head if self._first_head in pulses or not self._head_may_move else next(iter(pulses))
        if head not in pulses or not self.mandate.allows(pulses, head):
            return Step("The cluster is down, and too few hosts answer to start it.")
        return self._up("The cluster is down. Starting it.", pulses, [head], head)

    def _up(self, words: str, pulses: Mapping[str, Pulse], due: List[str], head: str) -> Step:
        if not (ready := tuple(name for name in due if not self._is_resting(name))):
            return Step(f"{fold(due)} needed `up` a moment ago, and gets it again later.")
        left_out = {name for name in due if name not in ready and not pulses[name].is_running}
        return Step(words, tuple(name for name in self._names if name in pulses and name not in left_out), head, ready)

    def _is_resting(self, host: str) -> bool:
        return host in self._tries and self._now < self._tries[host][1]


def _needs_up(name: str, host: Pulse, head: Pulse) -> bool:
    is_in_ray = head.alive is None or name in head.alive
    is_member = host.instance == head.instance and name in head.members
    return not host.is_running or not is_in_ray or not is_member or host.needs_tending
