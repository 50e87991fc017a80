"""Builds the inventory's `runtime` on the hosts, and fills its wheelhouse."""

import base64
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from raybootstrap.core.debug import SECRET_IN_URL
from raybootstrap.core.findings import Failure, bad_usage, error
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.results import PlanResult, WheelhouseResult
from raybootstrap.onhost import probe
from raybootstrap.onhost.packages import runtime
from raybootstrap.onhost.packages.runtime import UvSettings
from raybootstrap.planning.runtime import requirements, resolved_versions
from raybootstrap.sources import wheelhouse
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport.fleet import Fleet

PIECE_BYTES = 2 << 20
REMEDY = "Check `runtime.packages`. For hosts with no internet, set `wheelhouse` and run `raybootstrap wheelhouse`."


def build(fleet: Fleet, planned: PlanResult, emit: Emit) -> None:
    """The head resolves the versions once. A host that is added later gets the same ones."""
    settings, plan = fleet.inventory.runtime, planned.plan
    assert settings and plan
    spec, head, hosts = wheelhouse.spec_of(settings), plan.head.name, plan.builds_runtime

    def how(name: str) -> UvSettings:
        return UvSettings(env=fleet.hosts[name].env, python=settings.python, offline=bool(settings.wheelhouse))

    def build_on(name: str) -> None:
        emit(Progress(name, "building the runtime"))
        with _explaining(name, emit):
            fleet.call(name, runtime.build, spec=spec, versions=versions, how=how(name))
        emit(Progress(name, "runtime built", True))

    everyone = dict.fromkeys([head, *hosts])
    _send(fleet, spec, {name: _files(fleet, planned.facts[name]) for name in everyone}, plan.head.address, emit)
    emit(Note("Resolving the runtime's versions", passing=True))
    with _explaining(head, emit):
        known = resolved_versions(planned.facts)
        versions = known or fleet.call(head, runtime.resolve, spec=spec, packages=requirements(settings), how=how(head))
    fleet.each(hosts, build_on).or_raise()
    # Wheels that this leaves behind are only a waste of space.
    fleet.call_each(everyone, runtime.tidy, spec=spec)


def fill_wheelhouse(fleet: Fleet, emit: Emit, platform: Platform | None) -> WheelhouseResult:
    """Without a `platform`, the head is asked for its own."""
    settings, head = fleet.inventory.runtime, fleet.hosts[fleet.inventory.head]
    if not settings or not settings.wheelhouse:
        lines = "runtime:\n  packages: [torch]\n  wheelhouse: ./wheels"
        raise bad_usage("The inventory names no wheelhouse.", f"Add these lines:\n{lines}")
    if not platform:
        own, is_entered = fleet.own_python(head), bool(head.enter)
        facts = fleet.call(
            head.name, probe.gather, runtime="none", setup=head.setup, own_python=own, is_entered=is_entered
        )
        platform = _platform(HostFacts.model_validate(facts))
    platform = platform._replace(python=settings.python or platform.python)
    emit(Note(f"Fetching wheels for Python {platform.python} on {platform.machine} with glibc {platform.glibc}."))
    names = wheelhouse.fill(Path(settings.wheelhouse), requirements(settings), platform)
    return WheelhouseResult(folder=settings.wheelhouse, wheels=tuple(names))


def _platform(facts: HostFacts) -> Platform:
    assert facts.runtime
    return Platform(facts.runtime.base_version or "3.11", facts.runtime.machine, facts.runtime.glibc)


def _files(fleet: Fleet, facts: HostFacts) -> list[Path]:
    assert fleet.inventory.runtime and facts.runtime
    files = wheelhouse.wheels(fleet.inventory.runtime)
    has_uv = facts.runtime.has_uv or any(re.match(f"uv-.*{facts.runtime.machine}", file.name) for file in files)
    return files if has_uv else [*files, wheelhouse.uv_wheel(_platform(facts))]


def _send(fleet: Fleet, spec: str, files: dict[str, list[Path]], address: str, emit: Emit) -> None:
    """Each file goes to the head once, and from there to the rest."""
    head = fleet.inventory.head
    paths = {path.name: path for own in files.values() for path in own}

    def lacks(name: str) -> list[str]:
        wanted = paths.values() if name == head else files[name]
        return fleet.call(name, runtime.missing, spec=spec, sizes={path.name: path.stat().st_size for path in wanted})

    missing = fleet.each(files, lacks).or_raise()
    for number, (name, path) in enumerate(paths.items(), 1):
        emit(Note(f"Sending wheel {number} of {len(paths)}: {name}", passing=True))
        if name in missing[head]:
            _upload(fleet, spec, path)
        if others := [host for host in missing if host != head and name in missing[host]]:
            source = fleet.call(head, runtime.offer, spec=spec, name=name, address=address)
            fleet.call_each(others, runtime.fetch, spec=spec, name=name, source=source).or_raise()


def _upload(fleet: Fleet, spec: str, path: Path) -> None:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            text = base64.b64encode(piece).decode()
            fleet.ask_head(runtime.receive, spec=spec, name=path.name, piece=text, is_last=not file.peek(1))


@contextlib.contextmanager
def _explaining(host: str, emit: Emit) -> Iterator[None]:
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
