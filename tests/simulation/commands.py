"""What people run on the control machine: `submit`, `stop`, `jobs`, `down`, `up` and `supervise`."""

from dataclasses import dataclass

from raybootstrap.actions import running
from raybootstrap.actions.jobs import job_control
from raybootstrap.actions.lifecycle import supervise
from raybootstrap.core import codec
from raybootstrap.core.cluster.messages import MergeCordons
from raybootstrap.core.cluster.quorum import is_majority
from raybootstrap.core.cluster.supervision import Mandate
from raybootstrap.core.findings import Failure
from raybootstrap.core.health import cordons
from raybootstrap.core.jobs import ranks
from raybootstrap.core.jobs.records import JobSpec, Restaging
from raybootstrap.onhost.jobs import submission
from raybootstrap.onhost.store import cordon_store, node_state, record_store
from raybootstrap.onhost.system.refusal import Refusal
from tests.simulation import fake_up
from tests.simulation.network import ServiceClient
from tests.simulation.scheduler import clock

GRACE_SECONDS, CHECK_SECONDS = 2, 2


@dataclass
class Job:
    """What a user submits, and how that program behaves."""

    id: str
    nodes: int = 2
    # How long an attempt takes, and how many of the first ones fail by themselves.
    seconds: float = 10
    bugs: int = 0
    recover: bool = True
    max_restarts: int = 0
    is_driver: bool = False
    lost_after: float = 5
    after: str | None = None

    def attempt_in(self, env):
        return int(env[ranks.ATTEMPT_VARIABLE])

    def spec(self, hosts):
        slots = [{"host": host, "address": host, "processes": 1, "gpus": 1} for host in hosts]
        return JobSpec(
            id=self.id,
            command=("train.py",),
            launcher="ray" if self.is_driver else "node",
            slots=[] if self.is_driver else slots,
            nodes=0 if self.is_driver else self.nodes,
            folders=dict.fromkeys(hosts, "."),
            recover=self.recover,
            max_restarts=self.max_restarts,
            lost_after=self.lost_after,
            after=self.after,
            diagnose_after=0,
            notify="true",
        )


def submit(world, job):
    world.jobs[job.id] = job
    earlier = list(world.invariants.submitted)
    world.note(f"`submit` is run: {job}")
    try:
        fleet = _connect(world)
        world.invariants.earlier[job.id] = earlier
        if job.after:
            job_control.find(fleet, job.after)
        fleet.ask_head(_require_ray)
        fleet.ask_head(_stage, job=job)
        fleet.call_each(fleet.hosts, _stage, job=job)
        if fleet.ask_head(submission.submit, spec=codec.encode(job.spec(world.hosts)))["warnings"]:
            world.invariants.warned.add(job.id)
    except Failure as failure:
        world.note(f"`submit` of {job.id} fails: {failure.findings[0].message}")
    else:
        world.note(f"{job.id} is submitted")
        world.invariants.submitted.append(job.id)


def stop(world, job):
    world.note(f"`stop {job}` is run")
    try:
        fleet = _connect(world)
        details = job_control.stop(fleet, job_control.find(fleet, job), GRACE_SECONDS, lambda event: None).details
    except Failure as failure:
        world.note(f"`stop {job}` fails: {failure.findings[0].message}")
    else:
        world.invariants.note_over(job, f"`stop` exited with 0, and said {details.state}")
        world.invariants.note_shown(details)
        if details.state == "stopped":
            world.invariants.check_nothing_runs(job)


def down(world):
    world.note("`down --force` is run")
    world.is_down, earlier = True, [job for job in world.invariants.submitted if job not in world.invariants.warned]
    start = clock.now
    stopped, findings = fake_up.down(world.connect(world.inventory))
    world.note(f"`down` has stopped {stopped}")
    is_thorough = is_majority(stopped, world.hosts) and not world.head.is_ray_running and not findings
    # A host that fails just now may not have stored what the others need to know.
    hosts = [world.hosts[name] for name in stopped]
    if is_thorough and all(_is_sound(host, start) for host in hosts):
        world.invariants.must_stay_down = True
        for job in earlier:
            world.invariants.note_over(job, "`down` was run")
    # So that `supervise` has the time to do wrong.
    clock.wait(30)


def up(world):
    """As a person runs it who overrules no host that is away."""
    world.note("`up` is run")
    world.invariants.must_stay_down, mandate = False, Mandate(list(world.hosts), list(world.hosts), None)
    try:
        fake_up.up(world.connect(world.inventory), lambda event: None, None, mandate=mandate)
    except Failure as failure:
        world.note(f"`up` fails: {failure.findings[0].message}")
    else:
        world.is_down = False


def list_jobs(world):
    """Maps each job to what `jobs` shows of it. None if that fails."""
    try:
        listed = {job.id: job for job in job_control.list_jobs(_connect(world)).jobs}
    except Failure:
        return None
    for job in listed.values():
        if job.exit_status is not None:
            world.invariants.note_over(job.id, f"`jobs` showed it as {job.state}")
            world.invariants.note_shown(job)
    return listed


def cordoned_hosts(world):
    """None if the head does not answer."""
    try:
        return list(_connect(world).ask_head(lambda session: cordon_store.reasons(session.cluster)))
    except Failure:
        return None


class Supervisor(supervise.Supervisor):
    def __init__(self, world):
        super().__init__(lambda: world.inventory, world.connect, lambda note: world.note(f"supervise:{note.text}"))

    def _run_checks(self, head, name):
        """No simulated GPU is faulty, so a host that Ray reaches passes."""
        try:
            self._connect(self._inventory).call(head, _check, name=name)
        except Failure as failure:
            self._report(failure.findings)


def _is_sound(host, since):
    """Whether its home has had room since then, and the control machine has reached it."""
    world = host.world
    troubled_until = max(host.disk.full_until, host.switched_on, world.network.cut_until[world.control, host])
    return host.is_on and troubled_until < since


def _connect(world):
    fleet = world.connect(world.inventory)
    running.find_head(fleet)
    return fleet


# These run on the hosts.


def _require_ray(session):
    if not node_state.require(session)["is_head"] or not clock.process.host.is_ray_running:
        raise Refusal("Ray's head is not running there")


def _stage(session, job):
    node_state.require(session)
    if job.recover:
        record_store.write_restaging(session.cluster, job.id, Restaging({}, {}))
    clock.process.host.staged.add(job.id)


def _check(session, name):
    world, before = clock.process.host.world, cordon_store.read(session.cluster).get(name)
    clock.wait(CHECK_SECONDS)
    node = node_state.require(session)
    cluster = world.ray_clusters.get(node["instance"])
    if before and cluster and name in cluster.raylets and cluster.reaches(cluster.raylets[name]):
        now = clock.now + clock.process.host.wall_clock_offset
        lifted = cordon_store.change(
            session.cluster, [name], lambda old: cordons.after_passing_all(old, before["version"], now)
        )
        ServiceClient.call_head_patiently(node, MergeCordons(lifted))
