"""What `supervise` should do next, from what the hosts say and for how long they have said it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.quorum import is_majority
from raybootstrap.core.jobs.records import LOST_AFTER_SECONDS

# A host is left alone this long, for it may be starting, or rejoining by itself.
SETTLE_SECONDS = 5
SILENT_DASHBOARD_SECONDS = 120
# The first few tries of a host come this far apart, and later ones ever further.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, QUICK_TRIES = 15, 1800, 3
# A host that has needed nothing for this long starts afresh.
FORGIVEN_SECONDS = 600


class Seen(NamedTuple):
    """One host that answered."""

    # Of its Ray node. `head` is None if it has no record of one.
    head: str | None = None
    instance: str = ""
    started: float = 0
    is_running: bool = False
    needs_tending: bool = False
    reaches_head: bool = False
    # On a head.
    members: tuple[str, ...] = ()
    alive: frozenset[str] | None = None
    lost_after: float = LOST_AFTER_SECONDS


class Step(NamedTuple):
    # For the log.
    words: str
    # Run `up` on these hosts, with this head. With none, do nothing.
    hosts: tuple[str, ...] = ()
    head: str = ""
    # The hosts for whose sake it is run.
    due: tuple[str, ...] = ()
    lost_head: str | None = None


class Supervision:
    def __init__(self, names: Sequence[str], head: str, head_may_move: bool) -> None:
        self._names, self._first_head, self._head_may_move = names, head, head_may_move
        self._members: Sequence[str] = ()
        self._has_been_up = False
        # Since when each thing has been so: at the last look, and at this one.
        self._before: dict[tuple[str, str], float] = {}
        self._since: dict[tuple[str, str], float] = {}
        self._now = 0.0
        # By host: how many times in a row it needed `up`, and when it may next have it.
        self._tries: dict[str, tuple[int, float]] = {}

    def decide(self, seen: Mapping[str, Seen], now: float) -> Step:
        self._before, self._since, self._now = self._since, {}, now
        if not seen:
            return Step("No host answers. That may be this machine's own network, so nothing is done.")
        if not (nodes := [one for one in seen.values() if one.head]):
            return self._from_cold(seen)
        self._has_been_up = True
        newest = max(nodes, key=lambda one: (one.is_running, one.started))
        head, own = str(newest.head), seen.get(str(newest.head))
        self._members = (own.members if own else ()) or self._members or self._names
        lost = [name for name, one in seen.items() if name != head and one.head == head and not one.reaches_head]
        if is_majority(len(lost), len(self._members)):
            return self._without_the_head(seen, head, lost)
        if not own:
            return Step(f"The head, {head}, does not answer here. Too few hosts have lost it for it to be replaced.")
        if not own.is_running or (own.alive is None and self._lasted("silent", head) > SILENT_DASHBOARD_SECONDS):
            words = f"Ray has failed on the head, {head}."
            if self._lasted("dead", head) < SETTLE_SECONDS:
                return Step(words)
            return self._up(f"{words} Starting it again.", seen, [head], head)._replace(lost_head=head)
        unwell = [name for name, one in seen.items() if _needs_up(name, one, own)]
        if due := [name for name in unwell if self._lasted("unwell", name) >= SETTLE_SECONDS]:
            return self._up(f"Taking back {fold(due)}.", seen, due, head)
        away = [name for name in self._names if name not in seen]
        return Step(f"{len(seen) - len(unwell)} hosts are up" + (f"; {fold(away)} does not answer." if away else "."))

    def note_try(self, hosts: Sequence[str], now: float) -> None:
        """Whether it worked or not: a host that comes back and falls over again is as bad."""
        for host in hosts:
            count, not_before = self._tries.get(host, (0, float("-inf")))
            count = min(count + 1, 12) if now - not_before < FORGIVEN_SECONDS else 1
            pause = min(FIRST_PAUSE_SECONDS * 2 ** max(0, count - QUICK_TRIES), LONGEST_PAUSE_SECONDS)
            self._tries[host] = count, now + pause

    def _lasted(self, what: str, host: str) -> float:
        return self._now - self._since.setdefault((what, host), self._before.get((what, host), self._now))

    def _without_the_head(self, seen: Mapping[str, Seen], head: str, lost: list[str]) -> Step:
        """By then the old head has begun to end its jobs, and the new one's controllers wait as long again."""
        if self._lasted("lost", head) < max(one.lost_after for one in seen.values()):
            return Step(f"{fold(lost)} can't reach the head, {head}.")
        if not self._head_may_move:
            return Step(f"The head, {head}, is lost, and the inventory fixes it. Waiting for it.", lost_head=head)
        heir = min(lost, key=self._is_resting)
        others = {name: one for name, one in seen.items() if name != head}
        return self._up(f"The head, {head}, is lost. Moving it to {heir}.", others, [heir], heir)._replace(
            lost_head=head
        )

    def _from_cold(self, seen: Mapping[str, Seen]) -> Step:
        if self._has_been_up:
            return Step("The cluster was taken down. It is watched again after the next `up`.")
        head = self._first_head if self._first_head in seen or not self._head_may_move else next(iter(seen))
        if head not in seen or not is_majority(len(seen), len(self._names)):
            return Step("The cluster is down, and too few hosts answer to start it.")
        return self._up("The cluster is down. Starting it.", seen, [head], head)

    def _up(self, words: str, seen: Mapping[str, Seen], due: list[str], head: str) -> Step:
        if not (ready := tuple(name for name in due if not self._is_resting(name))):
            return Step(f"{fold(due)} needed `up` a moment ago, and gets it again later.")
        left_out = {name for name in due if name not in ready and not seen[name].is_running}
        return Step(words, tuple(name for name in self._names if name in seen and name not in left_out), head, ready)

    def _is_resting(self, host: str) -> bool:
        return host in self._tries and self._now < self._tries[host][1]


def _needs_up(name: str, host: Seen, head: Seen) -> bool:
    is_in_ray = head.alive is None or name in head.alive
    is_member = host.instance == head.instance and name in head.members
    # One that is cut off from the head can't be helped.
    is_cut_off = host.instance == head.instance and not host.reaches_head
    return not is_cut_off and (not host.is_running or not is_in_ray or not is_member or host.needs_tending)
