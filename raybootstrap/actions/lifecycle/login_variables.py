"""Gives the jobs on running hosts the variables that a login has now, as a host that starts would get them."""

from collections.abc import Callable

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.wording import some_of
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost.node import lifecycle
from raybootstrap.transport.fleet import Fleet

NAMES_SHOWN = 5


def refresh(fleet: Fleet, planned: PlanResult, lock: Callable[[], object], emit: Emit) -> None:
    """`lock` is called only if something has changed. A login that has failed says nothing of the variables."""
    assert planned.plan
    kept = {host.name: host for host in planned.plan.hosts if host.action == "keep"}
    logged_in = [name for name in kept if not planned.facts[name].shell.login_failure]

    def ask(name: str, stores: bool) -> list[str]:
        host = kept[name]
        return fleet.call(name, lifecycle.refresh_variables, env=host.env, unset=list(host.unset), stores=stores)

    found = fleet.each(logged_in, lambda name: ask(name, stores=False)).or_raise()
    if not (outdated := [name for name, changed in found.items() if changed]):
        return
    lock()
    fleet.each(outdated, lambda name: ask(name, stores=True)).or_raise()
    changed = sorted(set().union(*found.values()))
    listed = some_of(changed, NAMES_SHOWN)
    emit(Note(f"On {fold(outdated)} the login has changed {listed}. Jobs that start from now on get that."))
