"""Makes a host ready for a job: its folder, its variables and our code."""

from __future__ import annotations

import base64
import io
import os
import shlex
import tarfile
from pathlib import Path

from raybootstrap.onhost.jobs import job_files
from raybootstrap.onhost.network import file_transfer
from raybootstrap.onhost.node import node_state
from raybootstrap.onhost.probe import network, shell
from raybootstrap.onhost.rpc.session import Json, Refusal, Session
from raybootstrap.onhost.system import code_cache
from raybootstrap.onhost.system.files import JOB_VARIABLE, make_folder_once, read_record, write_private, write_record


def stage(
    session: Session,
    job: str,
    env: dict[str, str],
    is_driver: bool,
    subnets: dict[str, str],
    cwd: str | None = None,
    archive: str | None = None,
    source: Json | None = None,
    share: bool = False,
) -> Json:
    """`subnets` has the job's hosts, in order.

    The head gets the `archive` and shares it; the rest fetch it from that `source`, on the fast network.
    """
    node = node_state.require(session)
    reply: Json = {}
    if cwd:
        folder = Path.home() / os.path.expanduser(cwd)
        if session.host in subnets and not folder.is_dir():
            raise Refusal(f"--cwd {cwd} is not a folder here")
    else:
        folder = job_files.job_dir(session.cluster, job) / "work"
        content = file_transfer.fetch(source) if source else base64.b64decode(archive or "")
        make_folder_once(folder, lambda draft: _unpack(content, draft))
        if is_driver and archive:
            write_private(job_files.private_dir(node, job) / "archive", content)
        if share:
            reply["source"] = file_transfer.offer(session, node["address"], content)
    code = str(code_cache.install(session.sources))
    python_path = [code, str(folder)] if is_driver else [code]
    record = {"folder": str(folder), "env": env, "code": code, "python_path": python_path, "subnets": subnets}
    write_record(job_files.private_dir(node, job) / "staged.json", record)
    if is_driver:
        write_private(job_files.private_dir(node, job) / "worker.sh", _worker_script(node, job, record))
    seen = shell.relevant(job_files.job_environment(node, job))
    return {**reply, "folder": str(folder), "env": seen, "nics": network.nics()}


def recipe(session: Session, job: str) -> Json:
    """On the head: the arguments of `stage` for a host that joins while the driver runs."""
    node = node_state.require(session)
    staged, archive = job_files.staged(node, job), job_files.private_dir(node, job) / "archive"
    source = file_transfer.offer(session, node["address"], archive.read_bytes()) if archive.exists() else None
    cwd = read_record(job_files.job_dir(session.cluster, job) / "job.json")["cwd"]
    return {"job": job, "env": staged["env"], "subnets": staged["subnets"], "cwd": cwd, "source": source}


def _worker_script(node: Json, job: str, stage: Json) -> str:
    """Starts a driver's Ray workers in the job's folder, with its variables.

    Ray's own `env_vars` would show secrets in command lines and in job metadata. Whatever the driver's
    runtime_env has already changed is left as it is.
    """
    inherited, quote = node_state.raylets_environment(node), shlex.quote
    refreshed = {name: value for name, value in node_state.environment(node).items() if value != inherited.get(name)}
    lines = [f'[ "$(pwd -P)" != {quote(str(Path.home().resolve()))} ] || cd {quote(stage["folder"])}']
    for name, value in {**refreshed, **stage["env"], JOB_VARIABLE: job}.items():
        lines.append(f'[ "${{{name}-}}" != {quote(inherited.get(name, ""))} ] || export {name}={quote(value)}')
    code, folder = map(quote, stage["python_path"])
    lines.append(f'export PYTHONPATH={code}:"${{PYTHONPATH:+$PYTHONPATH:}}"{folder}')
    return "\n".join([*lines, f'exec {quote(node["python"])} "$@"', ""])


def _unpack(content: bytes, folder: Path) -> None:
    if content:
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            # We packed it ourselves, and links to data outside the folder must stay links.
            archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
            archive.extractall(folder)
