"""A `World` whose attempts begin through the real controller, which picks the hosts to ask and to await."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from raybootstrap.core.jobs.records import AttemptRecord, JobRecord, JobState
from raybootstrap.onhost.checkpoints.guard import Guard
from raybootstrap.onhost.controller import checkpoints, history, snapshot_hosts
from raybootstrap.onhost.facts import storage
from raybootstrap.onhost.rpc import server
from tests.bed.records import node_record

SHARED_CWD = {"shares_cwd": True, "cwd": "/project"}
PAIR = ("out/model.pt", "out/optimizer.pt")
TRAINER = [f"out/checkpoint-{{}}00/{name}" for name in ("model.bin", "optimizer.pt", "trainer_state.json")]
# Each file with the place of the host that writes it.
SHARDED_TRAINER = [
    *((0, name) for name in TRAINER[:2]),
    *((rank, f"out/checkpoint-{{}}00/rng_state_{rank}.pth") for rank in (0, 1)),
    (1, "out/checkpoint-{}00/dataloader_rank1.json"),
    (0, TRAINER[2]),
]
DEEPSPEED = [
    (0, "out/global_step{0}00/mp_rank_00_model_states.pt"),
    *((rank, f"out/global_step{{0}}00/zero_pp_rank_{rank}_optim_states.pt") for rank in (0, 1)),
]
PLACES = {
    "own": {},
    "local-cwd": {"cwd": "/project"},
    "shared-cwd": SHARED_CWD,
    "named": {**SHARED_CWD, "checkpoints": "out"},
}
EVERYWHERE = pytest.mark.parametrize("options", PLACES.values(), ids=PLACES)
FOLDERS = pytest.mark.parametrize("options", [{}, {"cwd": "/project"}], ids=["own", "local-cwd"])


class Waits(Exception):
    pass


def cluster_maker(make_world, monkeypatch):
    def make(hosts, **options):
        job = make_world(hosts=hosts, **options)
        job.has_optimizer, job.close, job.add, records = True, lambda: None, lambda host, address: None, {}

        monkeypatch.setattr(storage, "is_remote", lambda path: job.shares_cwd)

        def wait(why):
            if why:
                raise Waits(why)

        def take_guard(controller, guard, hosts):
            job.guard = controller._guard = guard

        monkeypatch.setattr(snapshot_hosts, "HelperHosts", lambda *args: job)
        monkeypatch.setattr(checkpoints, "Guard", partial(Guard, clock=lambda: job.now))
        monkeypatch.setattr(checkpoints.Checkpoints, "_start", take_guard)
        monkeypatch.setattr(history.record_store, "read", lambda cluster, name: records[name])
        monkeypatch.setattr(history.job_index, "newest_first", lambda cluster: reversed(records))
        monkeypatch.setattr(history, "time", SimpleNamespace(time=lambda: job.now))
        nodes = {host: SimpleNamespace(address="127.0.0.1") for host in hosts}
        monkeypatch.setattr(
            snapshot_hosts,
            "reservation",
            SimpleNamespace(
                connect=lambda _: None,
                alive_nodes=lambda: {host: nodes[host] for host in job.up},
                known_nodes=lambda: nodes,
            ),
        )

        def view():
            down = [host for host in job.all if host not in job.up]
            return SimpleNamespace(lost=down, silent=down)

        def start(ranks):
            job._sessions = {h: server.open_session({}, "all" if job.shared else h, h) for h in job.all}
            job.ranks, job.is_saving, job._counters, job.steps = list(ranks), False, [], []
            job.log.clear()
            warnings = job.guard.warnings if job.attempts else []
            attempt = AttemptRecord(len(job.attempts), job.ranks, job.now, epoch=1)
            state = JobState("running", attempts=[*job.attempts, attempt], checkpoint=job.safe, warnings=warnings)
            job.controller = controller = checkpoints.Checkpoints(node_record(), job.spec, job.log.append, lambda: 0)
            job.resumption = controller.begin(state, view, wait)
            job.attempts.append(replace(attempt, is_unprotected=job.resumption.is_unprotected))
            job._next_sample = job._next_presence = job.now
            if job.spec.has_snapshots:
                job.idle(0.01)
            return job.read(ranks[0])

        def resubmit(state="stopped"):
            """As `actions/jobs/resubmit.py` does: `continues` is always the first job of the chain."""
            records[job.spec.id] = JobRecord(job.spec, JobState(state, attempts=job.attempts, checkpoint=job.safe))
            job.spec = replace(job.spec, id=f"job{len(records) + 1}", continues="job", submitted=job.spec.submitted + 1)
            job.spec = replace(job.spec, folders=dict.fromkeys(job.up, ""))
            job.attempts, job.safe = [], None

        def come_back(host):
            job.reboot(host)
            job.controller._hosts.admit_holder(job.guard.add_holder)

        job.start, job.resubmit, job.come_back = start, resubmit, come_back
        return job

    return make


def saves(job, *numbers, names=PAIR):
    for number in numbers:
        job.train(400, step=40)
        for name in names:
            job.write(job.ranks[0], name.format(number), number)
        job.train(6, step=1), job.train(40, step=10)


def cut(job, number, name=PAIR[0]):
    job.train(400, step=40), job.write(job.ranks[0], name.format(number), number), job.idle(0.3)


def whole(number):
    return dict.fromkeys(PAIR, str(number))


def start_once_it_has_waited(job, ranks, awaited):
    with pytest.raises(Waits, match=awaited):
        job.start(ranks)
    job.reboot(awaited)
    return job.start(ranks)


def miss_an_attempt(job):
    job.start("a"), saves(job, 1, 2), job.fail("a")
    job.start("b"), saves(job, 3, 4, 5, 6), job.fail("b"), job.reboot("a")
    return job


def stop(job):
    job.fail(was_stopped=True), job.resubmit()
    job.now += 3600


def succeed(job):
    job._close_all(), job.controller.delete(), job.resubmit("succeeded")
    job.now += 3600


def sharded(job, name, *numbers, latest=False):
    for n in numbers:
        job.train(400, step=40)
        for rank, host in enumerate(job.ranks):
            job.write(host, name.format(n=n, rank=rank), n)
        if latest:
            job.write(job.ranks[0], "out/latest", f"global_step{n}00")
        job.train(6, step=1), job.train(40, step=10)


def spread_saves(job, layout, *numbers, then=lambda number: None):
    for number in numbers:
        job.train(400, step=40)
        for place, name in layout:
            job.write(job.ranks[place], name.format(number), number)
        then(number)
        job.train(6, step=1), job.train(40, step=10)


def link(job, name, target, by_the_job=False):
    path = job.folder("a") / name
    if by_the_job and job.spec.borrows_its_folder:
        job._claim("a", name)
    path.unlink(missing_ok=True), path.symlink_to(target)
    job.now += 0.001
    os.utime(path, ns=(job.now_ns(),) * 2, follow_symlinks=False)
