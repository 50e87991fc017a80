"""What the head knows of the cluster's hosts: which answer, which may get work, and whether they are a quorum."""

from __future__ import annotations

from typing import Mapping

from raybootstrap.core.cluster.cordon_table import CordonTable
from raybootstrap.core.cluster.live_job import LiveJob
from raybootstrap.core.cluster.liveness import Liveness
from raybootstrap.core.cluster.now import Now
from raybootstrap.core.cluster.quorum import is_quorum
from raybootstrap.core.cluster.replication import archive_hosts


class Members:
    def __init__(self, liveness: Liveness, gpus: Mapping[str, int], cordons: CordonTable) -> None:
        """`gpus` has each member of the cluster, with its number of GPUs."""
        self.liveness, self.cordons = liveness, cordons
        self.head, self.gpus = liveness.head, dict(gpus)
        # These follow from the heartbeats, as of the last `take_stock`.
        self.silent: list[str] = []
        self.without_gpus: list[str] = []
        self.usable = dict(gpus)
        self.has_quorum = True

    def take_stock(self, now: Now) -> None:
        liveness = self.liveness
        known = dict.fromkeys([*self.gpus, *liveness.voters, *liveness.heartbeats])
        self.silent = [host for host in known if liveness.is_silent(host, now.monotonic)]
        heard = known.keys() - self.silent
        self.without_gpus = [host for host, beat in liveness.heartbeats.items() if beat.lacks_its_gpus]
        self.has_quorum = is_quorum(heard, liveness.voters, self.head)
        self.usable = {
            host: count
            for host, count in self.gpus.items()
            if host in heard and host not in self.cordons.reasons and not liveness.is_ray_dead(host)
        }

    @property
    def is_ray_dead_on_head(self) -> bool:
        return self.liveness.is_ray_dead(self.head)

    def replica_hosts(self, job: LiveJob, now: Now) -> list[str]:
        if not job.spec.recover:
            return archive_hosts(self.liveness, list(self.gpus), now.monotonic)
        return [host for host in self.gpus if host != self.head and self.liveness.answers(host, now.monotonic)]
