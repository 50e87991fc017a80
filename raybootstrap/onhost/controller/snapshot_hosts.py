"""Which hosts take part in an attempt's snapshots: those that it begins with, and those that come later."""

from __future__ import annotations

import threading
import time
from functools import partial
from typing import Callable, Collection, Sequence

from raybootstrap.core.cluster.messages import ClusterView
from raybootstrap.core.debug import ignoring
from raybootstrap.core.findings import Failure
from raybootstrap.core.jobs.records import JobSpec, JobState
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.checkpoints.folder import protected_by
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.controller import history
from raybootstrap.onhost.node.helper_hosts import HelperHosts
from raybootstrap.onhost.ray_adapter import reservation
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.system import timeouts

# A job on one host keeps its copies on one of the first few others.
HOSTS_FOR_COPIES = 2
START_SECONDS, WAIT_SECONDS, LOOK_AGAIN_SECONDS = 240, 0.5, 30
PING_SECONDS = 3
# How often a controller looks for new hosts, and how long it may wait to try one again.
JOIN_SECONDS, LONGEST_JOIN_SECONDS = 2, 60


class SnapshotHosts:
    def __init__(
        self,
        node: NodeRecord,
        spec: JobSpec,
        state: JobState,
        former: Sequence[JobState],
        view: Callable[[], ClusterView],
    ) -> None:
        """`former` are the jobs that this one goes on from."""
        reservation.connect(node["head_address"])
        self._spec, self._view, ranks = spec, view, list(state.attempts[-1].hosts)
        present = self.present().difference(ranks)
        folders = {**spec.folders, **state.joined}
        staged = [host for host in sorted(folders, key=lambda host: host in spec.exclude) if host in present]
        involved = {host for past in [state, *former] for host in history.hosts_of(past)}
        # `up` stages a job on a host that was down when it was submitted.
        late = sorted(present.intersection(involved).difference(folders))
        if spec.is_driver:
            # Its actors may write on any host.
            ranks, others = [*ranks, *staged], late
        else:
            others = [*(host for host in staged if host in involved), *late]
            others += [host for host in staged if host not in involved][: HOSTS_FOR_COPIES * (len(ranks) == 1)]
        known = self.addresses()
        addresses = {host: known[host] for host in [*ranks, *others]}
        self._helpers = HelperHosts(node, spec.id, addresses, spec.silence_limit)

        def silent() -> list[str]:
            """Lists the hosts not to ask. One of the attempt's own counts only once it is lost."""
            return [*view().lost, *(host for host in view().silent if host not in ranks)]

        self._known = {*folders, *involved, *(slot["host"] for slot in spec.slots)}
        self.holders = Holders(
            self._helpers, protected_by(spec), ranks, others, silent, is_alone=len({*folders, *ranks, *others}) == 1
        )
        # Those that are up, and on which no helper of this job starts.
        self.unstaged: Collection[str] = ()
        self._dead: set[str] = set()
        # For each host that could not be taken in: when to try again, and how long the wait was.
        self._retries: dict[str, tuple[float, float]] = {}

    @property
    def lost(self) -> set[str]:
        """Those of a driver's hosts that are silent, or whose Ray has died."""
        return self._dead.union(self._view().lost).intersection(self.holders.ranks)

    def present(self) -> set[str]:
        return set(reservation.alive_nodes()).difference(self._view().silent)

    def addresses(self) -> dict[str, str]:
        return {host: node.address for host, node in reservation.known_nodes().items()}

    def not_answering(self) -> list[str]:
        """Asks the attempt's hosts themselves, since the head says nothing of them once the job has ended."""
        ranks, helpers = self.holders.ranks, self._helpers
        pings = [partial(helpers.call_each, [host], server.ping) for host in ranks]
        answers = timeouts.in_parallel(pings, PING_SECONDS)
        return [host for host, answer in zip(ranks, answers) if not answer or answer.failures]

    def await_helpers(self, closed: threading.Event) -> None:
        """Waits for those of the attempt's hosts, which may be busy or cut off for a moment. Any other is left out."""
        holders = self.holders
        waiting, deadline = holders.answering, time.monotonic() + START_SECONDS
        while waiting and time.monotonic() < deadline and not closed.is_set():
            failed = self._helpers.call_each(waiting, server.ping).failures
            self.unstaged = {*self.unstaged, *set(holders.others).intersection(failed)}
            waiting = [host for host in failed if host in holders.ranks and host in holders.answering]
            closed.wait(WAIT_SECONDS * bool(waiting))
        holders.others = [host for host in holders.others if host not in self.unstaged]

    def await_change(self, on_wait: Callable[[], None]) -> None:
        """Returns when a host has come or gone, or after a while."""
        before, deadline = self.present(), time.monotonic() + LOOK_AGAIN_SECONDS
        while time.monotonic() < deadline and self.present() == before:
            on_wait()
            time.sleep(WAIT_SECONDS)

    def admit_writers(self, take_in: Callable[[str], None]) -> float:
        """For a driver, whose actors may run on any host that joins. Returns when to look again."""
        alive = reservation.alive_nodes()
        self._dead = {host for host in self.holders.ranks if host not in alive}
        for host in alive.keys() - {*self.holders.ranks, *self.holders.silent()}:
            self._try(host, take_in)
        return JOIN_SECONDS

    def admit_holder(self, take_in: Callable[[str], None]) -> float:
        """For a job on one host, which needs no more than another that takes its copies. Returns when to look again."""
        holders = self.holders
        for host in sorted(self._known.difference(holders.ranks, holders.others, holders.silent())):
            if len(holders.answering) == 1:
                self._try(host, take_in)
        return JOIN_SECONDS

    def close(self) -> None:
        self._helpers.close()

    def _try(self, host: str, take_in: Callable[[str], None]) -> None:
        due, wait = self._retries.get(host, (0, JOIN_SECONDS))
        if time.monotonic() >= due and (node := reservation.alive_nodes().get(host)):
            self._retries[host] = time.monotonic() + wait, min(2 * wait, LONGEST_JOIN_SECONDS)
            with ignoring(Failure, because="Ray may show a host before the job is staged there"):
                self._helpers.add(host, node.address)
                take_in(host)
