"""Python, Ray and torch on the hosts."""

import shlex
from collections.abc import Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.core.nccl.messages import quoting
from raybootstrap.model import ray_versions
from raybootstrap.model.facts import HostFacts, Python
from raybootstrap.model.inventory import Host
from raybootstrap.model.startup_files import ONLY_ON_A_TERMINAL

ADD_A_RUNTIME = "Or have `up` build one, by adding these lines to the inventory:\nruntime:\n  packages: [torch, numpy]"


def shell_works(host: Host, facts: HostFacts) -> Iterator[Finding]:
    login_failure, setup_failure = facts.shell.login_failure, facts.shell.setup_failure
    if setup_failure:
        remedy = "Log in and run those lines, to see which one fails."
        if login_failure:
            remedy = (
                "It ran without what the start-up files define. Have it load what it uses, "
                "as in `. ~/miniconda3/etc/profile.d/conda.sh` before `conda activate`."
            )
        yield error("setup-failed", [host.name], f"The inventory's `setup` failed: {setup_failure}.", remedy)
    if login_failure and host.setup:
        message = f"A login shell did not come up ({login_failure}), so `setup` ran without it."
        yield info("login-shell-failed", [host.name], message, ONLY_ON_A_TERMINAL)
    elif login_failure:
        message = f"A login shell did not come up ({login_failure}), so jobs won't get all its variables."
        remedy = f"{ONLY_ON_A_TERMINAL} Or put what jobs need in the inventory's `setup`."
        yield warning("login-shell-failed", [host.name], message, remedy)


def has_ray(host: Host, facts: HostFacts) -> Iterator[Finding]:
    python = facts.python
    with_ray = [python.path for python in facts.pythons if python.ray]
    if (
        facts.shell.setup_failure
        or (facts.runtime and not facts.runtime.python)
        or (facts.ray_overlay and not facts.ray_overlay.is_laid)
    ):
        return
    if len(with_ray) > 1:
        message = f"Several Pythons have Ray, and none is on PATH: {', '.join(with_ray)}."
        yield error("python-ambiguous", [host.name], message, f"Choose one in the inventory: python: {with_ray[0]}")
    elif host.python and not facts.pythons:
        message = f"`python: {host.python}` is not a program there."
        yield error("python-missing", [host.name], message, "Fix the path, or remove it to have Python found.")
    elif not python:
        described = (f"{candidate.path} ({candidate.failure or candidate.version})" for candidate in facts.pythons)
        tried = ", ".join(described) or "none found"
        install = _pip(facts.pythons[0].path if facts.pythons else "python3", ray_versions.REQUIREMENT)
        remedy = f"Name the right one with `python:` or `setup:`; or run: {install}\n  {ADD_A_RUNTIME}"
        yield error("ray-missing", [host.name], f"No Python has Ray. Tried: {tried}.", remedy)
    elif python.missing_ray_extras:
        message = f"Ray can't take jobs without {', '.join(python.missing_ray_extras)}."
        yield error("ray-incomplete", [host.name], message, f"Run: {_pip(python.path, f'ray[default]=={python.ray}')}")
    elif python.ray_failure:
        yield _conflict(host, python)


def ray_is_tested(host: Host, facts: HostFacts) -> Iterator[Finding]:
    if not (python := facts.python) or not python.ray:
        return
    release, install = ray_versions.release(python.ray), _pip(python.path, ray_versions.REQUIREMENT)
    if release < ray_versions.FIRST_WITH_TOKENS:
        message = f"Ray {python.ray} has no token authentication: anyone who reaches its ports can run code."
        yield error("ray-without-token", [host.name], message, f"Run: {install}\n  {ADD_A_RUNTIME}")
    if not ray_versions.OLDEST <= release <= ray_versions.NEWEST:
        tested = "{}.{} to {}.{}".format(*ray_versions.OLDEST, *ray_versions.NEWEST)
        message = f"Ray {python.ray} has not been tested with this raybootstrap; {tested} have."
        yield warning("ray-untested", [host.name], message, f"It may well work. If not: {install}")


def _conflict(host: Host, python: Python) -> Finding:
    lines = [
        f"{user} needs {name}{bounds}, and {found} is installed" for user, name, bounds, found in python.ray_conflicts
    ]
    message = quoting(
        "Ray's daemons can't be imported, because its packages disagree:", [*lines[:6], str(python.ray_failure)]
    )
    install = _pip(
        python.path, f"ray[default]=={python.ray}", *(name + bounds for _, name, bounds, _ in python.ray_conflicts)
    )
    return error("ray-packages-conflict", [host.name], message, f"Run: {install}\n  {ADD_A_RUNTIME}")


def versions_agree(cluster: ClusterFacts) -> Iterator[Finding]:
    pythons = {name: python for name, facts in cluster.facts.items() if (python := facts.python)}
    rays = {name: python.ray for name, python in pythons.items()}
    if odd := odd_ones(rays):
        remedy = f"On those hosts, run: {_pip(pythons[odd[0]].path, f'ray[default]=={next(iter(grouped(rays)))}')}"
        yield error("ray-version-mismatch", odd, f"Ray's version differs, and Ray refuses that:{table(rays)}", remedy)
    versions = {name: python.version for name, python in pythons.items()}
    if odd := odd_ones(versions):
        message = f"Python's version differs, and Ray refuses even another patch release:{table(versions)}"
        yield error("python-version-mismatch", odd, message, f"Install Python {next(iter(grouped(versions)))} there.")
    torches = {name: pythons[name].torch or "no torch" for name in cluster.training if name in pythons}
    if odd := odd_ones(torches):
        message = f"torch differs, so ranks may hang or disagree:{table(torches)}"
        yield warning("torch-version-mismatch", odd, message, "Install the same torch on every host.")


def _pip(python: str, *requirements: str) -> str:
    return shlex.join([python, "-m", "pip", "install", *dict.fromkeys(requirements)])
