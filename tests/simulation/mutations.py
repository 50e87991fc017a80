"""Takes the fix for one of X2 to X6 out of the real code, to show that the simulation then fails."""

from raybootstrap.actions.jobs import job_control
from raybootstrap.core.cluster import head_choice
from raybootstrap.core.cluster.job_steps import JobSteps
from raybootstrap.core.cluster.replication import Replicas
from raybootstrap.core.cluster.supervision import Supervision
from raybootstrap.onhost.controller.head_link import HeadLink
from tests.simulation.scheduler import clock


def keep_endings_on_the_head_alone():
    due, has_quorum = Replicas.due, Replicas.has_quorum
    Replicas.due = lambda self, record, hosts, *rest: due(self, record, [] if record.state.has_ended else hosts, *rest)
    Replicas.has_quorum = lambda self, state, voters: state.has_ended or has_quorum(self, state, voters)
    JobSteps._awaits_the_other_half = lambda self, job, now: False


def keep_stops_on_the_head_alone():
    job_control._record_the_stop = lambda fleet, job, grace: None


def delete_checkpoints_before_recording_success():
    commit = HeadLink.commit

    def delete_and_commit(self, state, *rest):
        if state.state == "succeeded":
            self._services.checkpoints.delete()
        commit(self, state, *rest)

    HeadLink.commit = delete_and_commit


def order_heads_by_their_clocks():
    def newest(known):
        clusters = clock.process.host.world.ray_clusters.values()
        started = {(cluster.head.name, cluster.epoch): cluster.started_by_its_clock for cluster in clusters}
        return max(
            (each.last for each in known), key=lambda last: started.get((last.head, last.epoch), 0), default=None
        )

    head_choice.newest = newest


def give_hosts_without_a_node_no_say():
    Supervision.head_address = property(lambda self: "", lambda self, address: None)


WITHOUT_THE_FIX = {
    "X2": keep_endings_on_the_head_alone,
    "X3": keep_stops_on_the_head_alone,
    "X4": delete_checkpoints_before_recording_success,
    "X5": order_heads_by_their_clocks,
    "X6": give_hosts_without_a_node_no_say,
}
