"""Makes a host ready for a job: its folder, its variables and our code."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.cluster.lease import Lease
from raybootstrap.core.jobs.records import JobSpec, Restaging, Staged
from raybootstrap.core.names import CLAIMS_VARIABLE, JOB_VARIABLE, LEASE_VARIABLE, READS_VARIABLE, STEPS_VARIABLE
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.facts import network, shell
from raybootstrap.onhost.jobs import job_inputs, job_status
from raybootstrap.onhost.ray_adapter import daemons
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state, record_store
from raybootstrap.onhost.store.claims import Claims
from raybootstrap.onhost.store.snapshot_store import SnapshotStore
from raybootstrap.onhost.system import code_cache
from raybootstrap.onhost.system.files import make_folder_once, write_private, write_record
from raybootstrap.onhost.system.refusal import Refusal
from raybootstrap.onhost.transfer import trees
from raybootstrap.onhost.transfer.operations import in_home


class Recipe(TypedDict):
    """What a host needs to know to stage a job."""

    job: str
    env: dict[str, str]
    expanded: list[str]
    is_driver: bool
    # Maps each of the job's hosts, in order, to its subnet.
    subnets: dict[str, str]
    cwd: str | None
    packages: str | None
    # Where to fetch its files and packages, on the fast network.
    sources: list[job_inputs.Source]
    # Whether it may be resumed under another head, and so must be whole after a power cut.
    recovers: bool
    lease: str | None
    # Under `--cwd`: the job whose snapshots need to know which files its Pythons write.
    claims_for: str | None


class StageResult(TypedDict):
    folder: str
    hostname: str
    # What the job will see, for the control machine to warn of.
    env: dict[str, str]
    nics: list[network.NicFacts]


@operation(job_inputs.SECONDS, is_long=True)
def stage(session: Session, *, recipe: Recipe) -> StageResult:
    """Prepares a job's folder, packages and variables on this host. Files that the job has written are kept."""
    node, job, sync = node_state.require(session), recipe["job"], recipe["recovers"]
    private = job_files.private_dir(node, job)
    folder = in_home(recipe["cwd"]) if recipe["cwd"] else job_files.job_dir(session.cluster, job) / "work"
    if recipe["cwd"] and session.host in recipe["subnets"] and not folder.is_dir():
        raise Refusal(f"--cwd {recipe['cwd']} is not a folder here", "Make it on every host, or leave --cwd out.")
    for source in recipe["sources"]:
        job_inputs.pull(session, source, sync)
    if not recipe["cwd"]:
        submitted = job_files.submitted_dir(session.cluster, job)
        make_folder_once(folder, lambda draft: trees.clone(trees.scan(submitted), draft, links=False, sync=sync))
    code = str(code_cache.install(session.sources))
    python_path = [code]
    if recipe["packages"]:
        python_path.append(str(job_files.packages_dir(recipe["packages"])))
        # For `clean`, which goes by when they were last used.
        os.utime(python_path[-1])
    env = {name: value for name, value in recipe["env"].items() if name != CLAIMS_VARIABLE}
    if STEPS_VARIABLE in env:
        env[READS_VARIABLE] = str(job_files.watched_notes(node, job))
    if recipe["claims_for"]:
        claims = Claims(SnapshotStore(session.cluster, recipe["claims_for"]), session.host, str(folder))
        env[CLAIMS_VARIABLE] = claims.for_the_hook()
        if recipe["is_driver"]:
            # On a host that joins, an actor may start before the snapshots have taken that host in.
            claims.add(())
    record = Staged(
        folder=str(folder),
        env=env,
        code=code,
        python_path=python_path + [str(folder)] * recipe["is_driver"],
        packages=recipe["packages"],
        subnets=recipe["subnets"],
        expanded=tuple(recipe["expanded"]),
    )
    if recipe["recovers"]:
        record_store.write_restaging(session.cluster, job, Restaging(recipe["env"], recipe["subnets"]))
    write_record(private / "staged.json", record)
    if recipe["is_driver"]:
        write_private(
            job_files.worker_script(node, job), _worker_script(node, job, record, recipe["lease"]), sync=False
        )
    seen = shell.relevant(job_files.job_environment(node, job))
    return StageResult(folder=str(folder), hostname=os.uname().nodename, env=seen, nics=network.nics())


@operation(job_inputs.SECONDS, is_long=True)
def recipe_of_driver(session: Session, *, job: str) -> Recipe:
    """On the head: returns the recipe of a running Ray driver, for a host that is joining."""
    node = node_state.require(session)
    staged, spec = job_files.staged(node, job), job_status.current(session, job).spec
    inputs = (
        job_input for job_input in job_inputs.of_job(job, staged.packages) if job_inputs.has(session, what=job_input)
    )
    return recipe_of(
        spec, staged.env, staged.subnets, [job_inputs.offer(session, what=job_input) for job_input in inputs]
    )


def recipe_of(spec: JobSpec, env: dict[str, str], subnets: dict[str, str], sources: list[job_inputs.Source]) -> Recipe:
    lease = Lease.of(spec.id, spec)
    return Recipe(
        job=spec.id,
        env={**env, STEPS_VARIABLE: "1"} if spec.has_snapshots else env,
        expanded=list(spec.expanded),
        is_driver=spec.is_driver,
        subnets=subnets,
        cwd=spec.cwd,
        packages=spec.packages,
        sources=sources,
        recovers=spec.recover,
        lease=str(lease) if lease else None,
        claims_for=(spec.continues or spec.id) if spec.has_snapshots and spec.borrows_its_folder else None,
    )


def _worker_script(node: NodeRecord, job: str, stage: Staged, lease: str | None) -> str:
    """Returns the shell script that gives a driver's Ray workers the job's folder and variables.

    Ray's own `env_vars` would show secrets in command lines and in job metadata. Whatever the driver's runtime_env has
    already changed is left as it is.
    """
    stored, quote = node_state.stored_environment(node), shlex.quote
    inherited = stored["raylet"] or stored["env"]
    current = {**job_files.job_defaults(job), **stored["env"]}
    variables = job_files.own_variables(stage, stored["env"])
    refreshed = {name: value for name, value in current.items() if value != inherited.get(name)}
    own = {**current, **variables}.get("BASH_ENV")
    lines = [f"BASH_ENV={quote(own)}" if own else "unset BASH_ENV"]
    lines += [f'[ "$(pwd -P)" != {quote(str(Path.home().resolve()))} ] || cd {quote(stage.folder)}']
    for name, body in refreshed.items():
        # This is how bash exports a function, such as `module`.
        if function := re.fullmatch(r"BASH_FUNC_(\w+)%%", name):
            lines.append(f"eval {quote(f'{function[1]} {body}')}; export -f {function[1]}")
    refreshed = {name: value for name, value in refreshed.items() if name.isidentifier()}
    for name, value in {**refreshed, **variables, JOB_VARIABLE: job}.items():
        lines.append(f'[ "${{{name}-}}" != {quote(inherited.get(name, ""))} ] || export {name}={quote(value)}')
    # The login may have dropped one since Ray started.
    dropped = inherited.keys() - {*current, *variables, *daemons.raylet_environment({}, node["temp_dir"]), "TMPDIR"}
    for name in filter(str.isidentifier, sorted(dropped)):
        lines.append(f'[ "${{{name}-}}" != {quote(inherited[name])} ] || unset {name}')
    if lease:
        lines.append(f"export {LEASE_VARIABLE}={quote(lease)}")
    *ahead, folder = map(quote, stage.python_path)
    if stage.packages:
        lines.append(f'export PATH={ahead[-1]}/bin:"$PATH"')
    lines.append(f'export PYTHONPATH={":".join(ahead)}:"${{PYTHONPATH:+$PYTHONPATH:}}"{folder}')
    return "\n".join([*lines, ""])
