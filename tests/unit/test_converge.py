"""What a plan does to a cluster that runs."""

from raybootstrap.model.facts import ActiveJob, Node, RayView, Remains
from raybootstrap.model.inventory import Host
from raybootstrap.planning.changes import stragglers
from tests.unit.clusters import blamed, facts, plan_of

TRAINING, DRIVER = ActiveJob(id="job-a", hosts=("gpu01", "gpu02")), ActiveJob(id="job-b")


def replan(jobs=(), alive=("gpu01", "gpu02", "gpu03"), changed=(), crashed=(), **keys):
    first = plan_of([facts(number) for number in (1, 2, 3)]).plan

    def running(number, host):
        place = {"name": host.name, "head": "gpu01", "is_head": host.is_head, "address": host.address}
        node = Node(
            instance=first.instance,
            fingerprint=host.fingerprint + "!" * (host.name in changed),
            running=host.name not in crashed,
            processes=9,
            temp_dir=host.temp_dir,
            ports=first.ports,
            members=(),
            **place,
        )
        return facts(number, node=node, ray=RayView(alive=alive, jobs=jobs) if host.is_head else None)

    result = plan_of([running(number, host) for number, host in enumerate(first.hosts, 1)], **keys)
    assert ("jobs-running" in blamed(result)) == bool(result.plan.kills_jobs)
    return [host.name for host in result.plan.hosts if host.action != "keep"], list(result.plan.kills_jobs)


def test_only_the_jobs_on_a_host_that_restarts_are_at_stake():
    assert replan([TRAINING, DRIVER]) == ([], [])
    assert replan([TRAINING], changed=["gpu03"]) == (["gpu03"], [])
    assert replan([TRAINING, DRIVER], changed=["gpu03"]) == (["gpu03"], ["job-b"])
    assert replan([TRAINING, DRIVER], changed=["gpu02"]) == (["gpu02"], ["job-a", "job-b"])


def test_a_host_that_crashed_or_that_ray_has_lost_is_restarted_without_force():
    assert replan([DRIVER], crashed=["gpu02"]) == replan([DRIVER], alive=["gpu01", "gpu03"]) == (["gpu02"], [])


def test_a_head_whose_dashboard_is_silent_is_rebuilt_but_not_over_a_job():
    assert replan([TRAINING], alive=None)[1] == ["job-a"] and "gpu01" in replan(alive=None)[0]


def test_a_removed_host_stays_on_record_only_while_it_is_in_ray_and_out_of_reach():
    roster = tuple(Host(name=name, hostname=name) for name in ("head", "stopped", "silent", "gone"))
    head = Remains(node=Node.model_construct(roster=roster), ray=RayView(alive={"head", "stopped", "silent"}, jobs=()))
    dropped = {"stopped": Remains(), "silent": None, "gone": None}
    assert [host.name for host in stragglers({"head": head}, dropped)] == ["silent"]
