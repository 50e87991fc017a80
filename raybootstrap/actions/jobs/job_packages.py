"""`--with` and `--requirements`: installs the packages that the hosts lack into a folder for the job."""

from pathlib import Path

from raybootstrap.core.compare import grouped
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.host_ranges import fold
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import JobRequest
from raybootstrap.onhost.packages import installed
from raybootstrap.sources.overlay import KEPT, Overlay
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport.fleet import Fleet


def prepare(fleet: Fleet, request: JobRequest, hosts: list[str], emit: Emit, may_build: bool) -> Path | None:
    """Returns a local folder with the job's extra packages, or None if the hosts have them all."""
    emit(Note("Resolving the job's packages", passing=True))
    environments = fleet.call_each(hosts, installed.look).or_raise()
    if len(machines := grouped({host: environment["machine"] for host, environment in environments.items()})) > 1:
        message = (
            f"The job's hosts differ: {'; '.join(f'{fold(names)} is {kind}' for kind, names in machines.items())}."
        )
        raise Failure(error("packages-failed", [], message, "Choose hosts of one kind, with --hosts or --exclude."))
    first = next(iter(environments.values()))
    glibc = min(
        (environment["glibc"] for environment in environments.values()), key=lambda text: [*map(int, text.split("."))]
    )
    # A package that only some hosts have counts as missing, so the job brings it to all of them.
    base = {
        name: package
        for environment in environments.values()
        for name, package in environment["packages"].items()
        if name in KEPT or all(other["packages"].get(name) == package for other in environments.values())
    }
    runtime = fleet.inventory.runtime
    platform = Platform(first["python"], first["machine"], glibc)
    overlay = Overlay(platform, base, runtime.wheelhouse if runtime else None, may_build)
    if not (pins := overlay.resolve(request.packages, request.requirements)):
        emit(Note("The hosts already have the packages that the job asks for."))
        return None
    emit(Note(f"This job also gets {', '.join(overlay.in_words(pin) for pin in pins)}."))
    return overlay.install(pins)
