"""Builds the inventory's `runtime` on the hosts, and fills its wheelhouse."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from raybootstrap.actions.files import transfers
from raybootstrap.core.debug import SECRET_IN_URL
from raybootstrap.core.findings import Failure, bad_usage, error
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.plan import Plan
from raybootstrap.model.results import PlanResult, WheelhouseResult
from raybootstrap.onhost import probe
from raybootstrap.onhost.packages import runtime
from raybootstrap.onhost.packages.runtime import UvSettings
from raybootstrap.onhost.transfer import sharing, trees
from raybootstrap.planning.runtime import requirements, resolved_versions
from raybootstrap.sources import wheelhouse
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport.fleet import Fleet

REMEDY = "Check `runtime.packages`. For hosts with no internet, set `wheelhouse` and run `raybootstrap wheelhouse`."


def build(fleet: Fleet, planned: PlanResult, emit: Emit) -> None:
    """Builds the runtime on the hosts that lack it.

    The head resolves the package versions once, so that a host which is added later gets the same ones.
    """
    settings, plan = fleet.inventory.runtime, planned.plan
    assert settings and plan
    spec, head, hosts = wheelhouse.spec_of(settings), plan.head.name, plan.builds_runtime

    def uv_settings(name: str) -> UvSettings:
        return UvSettings(env=fleet.hosts[name].env, python=settings.python, offline=bool(settings.wheelhouse))

    def build_on(name: str) -> None:
        emit(Progress(name, "building the runtime"))
        with _as_runtime_failure(name, emit):
            fleet.call(name, runtime.build, spec=spec, versions=versions, how=uv_settings(name))
        emit(Progress(name, "runtime built", True))

    head_and_hosts = dict.fromkeys([head, *hosts])
    _send_wheels(fleet, spec, {name: _wheels_for(fleet, planned.facts[name]) for name in head_and_hosts}, plan, emit)
    emit(Note("Resolving the runtime's versions", passing=True))
    with _as_runtime_failure(head, emit):
        known = resolved_versions(planned.facts)
        versions = known or fleet.call(
            head, runtime.resolve, spec=spec, packages=requirements(settings), how=uv_settings(head)
        )
    fleet.each(hosts, build_on).or_raise()
    # Wheels that this leaves behind are only a waste of space.
    fleet.call_each(head_and_hosts, runtime.tidy, spec=spec)


def fill_wheelhouse(fleet: Fleet, emit: Emit, platform: Platform | None) -> WheelhouseResult:
    """Downloads the runtime's wheels for `platform`, or by default for the head's platform."""
    settings, head = fleet.inventory.runtime, fleet.hosts[fleet.inventory.head]
    if not settings or not settings.wheelhouse:
        lines = "runtime:\n  packages: [torch]\n  wheelhouse: ./wheels"
        raise bad_usage("The inventory names no wheelhouse.", f"Add these lines:\n{lines}")
    if not platform and fleet.inventory.image and not fleet.ask_head(probe.remains)["own_container"]:
        raise bad_usage("The image's Python is not known before `up`.", "Pass --python, --machine and --glibc.")
    if not platform:
        own_python, is_entered = fleet.own_python(head), bool(head.enter)
        facts = fleet.call(
            head.name, probe.gather, runtime="none", setup=head.setup, own_python=own_python, is_entered=is_entered
        )
        platform = _platform(HostFacts.model_validate(facts))
    platform = platform._replace(python=settings.python or platform.python)
    emit(Note(f"Fetching wheels for Python {platform.python} on {platform.machine} with glibc {platform.glibc}."))
    names = wheelhouse.fill(Path(settings.wheelhouse), requirements(settings), platform)
    return WheelhouseResult(folder=settings.wheelhouse, wheels=tuple(names))


def _platform(facts: HostFacts) -> Platform:
    assert facts.runtime
    return Platform(facts.runtime.base_version or "3.11", facts.runtime.machine, facts.runtime.glibc)


def _wheels_for(fleet: Fleet, facts: HostFacts) -> list[Path]:
    """Lists the wheels to send to a host, with one for uv if the host has no uv."""
    assert fleet.inventory.runtime and facts.runtime
    files = wheelhouse.wheels(fleet.inventory.runtime)
    has_uv = facts.runtime.has_uv or any(re.match(f"uv-.*{facts.runtime.machine}", file.name) for file in files)
    return files if has_uv else [*files, wheelhouse.uv_wheel(_platform(facts))]


def _send_wheels(fleet: Fleet, spec: str, files: dict[str, list[Path]], plan: Plan, emit: Emit) -> None:
    """Uploads the wheels to the head once, and has the other hosts fetch them from there."""
    head, paths = plan.head.name, {path.name: str(path) for wheels in files.values() for path in wheels}
    folder = fleet.call_each(files, runtime.make_room, spec=spec).or_raise()[head]
    if not paths:
        return
    groups, unreached = sharing.groups(fleet, dict.fromkeys(files, folder))
    if unreached:
        raise Failure(*unreached)
    entries = filter(None, (trees.entry_of(name, path, os.stat(path)) for name, path in paths.items()))
    report = transfers.upload_to(fleet, head, folder, trees.Tree("", list(entries), [], [], paths), "wheels", emit)
    if report["failed"]:
        raise Failure(*transfers.of_names_left([head], [], report["failed"]))
    others = [group[0] for group in groups[1:] if any(map(files.get, group))]
    transfers.spread(fleet, head, others, {host.name: host.address for host in plan.hosts}, folder).or_raise()


@contextlib.contextmanager
def _as_runtime_failure(host: str, emit: Emit) -> Iterator[None]:
    """Reports a host's refusal as `runtime-failed`, with any credentials in URLs hidden."""
    try:
        yield
    except Failure as failure:
        emit(Progress(host, "the runtime was not built", False))
        [cause] = failure.findings
        # A refusal that has a remedy of its own, like a full disk, is not about the packages.
        if cause.code != "host-refused" or cause.remedy:
            raise
        message = SECRET_IN_URL.sub("(hidden)@", cause.message)
        raise Failure(error("runtime-failed", cause.hosts, message, REMEDY)) from None
