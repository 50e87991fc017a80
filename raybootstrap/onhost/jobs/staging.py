"""Makes a host ready for a job: its folder, its variables and our code."""

from __future__ import annotations

import base64
import io
import os
import shlex
import tarfile
from pathlib import Path
from typing import TypedDict

from raybootstrap.core.jobs.records import Staged
from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.network import file_transfer
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import network, shell
from raybootstrap.onhost.rpc.session import Refusal, Session, operation
from raybootstrap.onhost.system import code_cache
from raybootstrap.onhost.system.files import make_folder_once, sync_to_disk, write_private, write_record


class Recipe(TypedDict):
    job: str
    env: dict[str, str]
    is_driver: bool
    # Of the job's hosts, in order.
    subnets: dict[str, str]
    cwd: str | None
    # Where to fetch the job's files, on the fast network.
    source: file_transfer.Offer | None
    # Whether every host keeps them as they were submitted. The head always does.
    keeps_files: bool


class Ready(TypedDict):
    folder: str
    hostname: str
    # What the job will see, for the control machine to warn of.
    env: dict[str, str]
    nics: list[network.NicFacts]
    source: file_transfer.Offer | None


@operation(300, is_long=True)
def stage(session: Session, *, recipe: Recipe, archive: str | None = None, share: bool = False) -> Ready:
    """The head gets the `archive` and shares it; the rest fetch it from there."""
    node, job, offer = node_state.require(session), recipe["job"], None
    private = job_files.private_dir(node, job)
    if recipe["cwd"]:
        folder = Path.home() / os.path.expanduser(recipe["cwd"])
        if session.host in recipe["subnets"] and not folder.is_dir():
            raise Refusal(f"--cwd {recipe['cwd']} is not a folder here", "Make it on every host, or leave --cwd out.")
    else:
        folder = job_files.job_dir(session.cluster, job) / "work"
        content = file_transfer.fetch(recipe["source"]) if recipe["source"] else base64.b64decode(archive or "")
        make_folder_once(folder, lambda draft: _unpack(content, draft, recipe["keeps_files"]))
        if content and (archive or recipe["keeps_files"]):
            write_private(job_files.archive_path(session.cluster, job), content, sync=recipe["keeps_files"])
        if share:
            offer = file_transfer.offer(session, node["address"], content)
    code = str(code_cache.install(session.sources))
    python_path = [code, str(folder)] if recipe["is_driver"] else [code]
    record = Staged(
        folder=str(folder), env=recipe["env"], code=code, python_path=python_path, subnets=recipe["subnets"]
    )
    write_record(private / "staged.json", record)
    if recipe["is_driver"]:
        write_private(private / "worker.sh", _worker_script(node, job, record), sync=False)
    seen = shell.relevant(job_files.job_environment(node, job))
    return Ready(folder=str(folder), hostname=os.uname().nodename, env=seen, nics=network.nics(), source=offer)


@operation()
def recipe_of_driver(session: Session, *, job: str) -> Recipe:
    """On the head, for a host that joins while the driver runs."""
    node = node_state.require(session)
    staged, archive = job_files.staged(node, job), job_files.archive_path(session.cluster, job)
    # Where release 1 kept it.
    archive = archive if archive.exists() else job_files.private_dir(node, job) / "archive"
    source = file_transfer.offer(session, node["address"], archive.read_bytes()) if archive.exists() else None
    spec = job_files.read_spec(job_files.job_dir(session.cluster, job))
    cwd = spec["cwd"] if spec else None
    env, subnets = staged["env"], staged["subnets"]
    return Recipe(job=job, env=env, is_driver=True, subnets=subnets, cwd=cwd, source=source, keeps_files=False)


def _worker_script(node: NodeRecord, job: str, stage: Staged) -> str:
    """Read by the shell that starts a driver's Ray worker, to give it the job's folder and variables.

    Ray's own `env_vars` would show secrets in command lines and in job metadata. Whatever the driver's
    runtime_env has already changed is left as it is.
    """
    stored, quote = node_state.stored_environment(node), shlex.quote
    inherited = stored["raylet"] or stored["env"]
    current = {**job_files.job_defaults(job), **stored["env"]}
    refreshed = {name: value for name, value in current.items() if value != inherited.get(name)}
    own = {**current, **stage["env"]}.get("BASH_ENV")
    lines = [f"BASH_ENV={quote(own)}" if own else "unset BASH_ENV"]
    lines += [f'[ "$(pwd -P)" != {quote(str(Path.home().resolve()))} ] || cd {quote(stage["folder"])}']
    for name, value in {**refreshed, **stage["env"], JOB_VARIABLE: job}.items():
        lines.append(f'[ "${{{name}-}}" != {quote(inherited.get(name, ""))} ] || export {name}={quote(value)}')
    code, folder = map(quote, stage["python_path"])
    lines.append(f'export PYTHONPATH={code}:"${{PYTHONPATH:+$PYTHONPATH:}}"{folder}')
    return "\n".join([*lines, ""])


def _unpack(content: bytes, folder: Path, sync: bool) -> None:
    """With `sync`, the files are whole after a power cut too."""
    if content:
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            # We packed it ourselves, and links to data outside the folder must stay links.
            archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
            archive.extractall(folder)
    for path in folder.rglob("*") if sync else ():
        if not path.is_symlink() and os.access(path, os.R_OK):
            sync_to_disk(path)
