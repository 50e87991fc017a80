"""Which hosts a job may run on, with how many ranks and GPUs. A job that can never fit is refused here."""

import posixpath
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from raybootstrap.core.findings import Failure, Finding, Severity, bad_usage, error
from raybootstrap.core.health import cordons
from raybootstrap.core.health.records import Cordon
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.jobs.records import SlotRecord
from raybootstrap.model.jobs import JobRequest
from raybootstrap.model.plan import Member

LAUNCHERS = re.compile(
    r"(torchrun|deepspeed|mpirun|mpiexec|horovodrun|accelerate launch|fabric run|accelerate-launch"
    r"|python[\d.]*( -\w)* -m (torch\.distributed\.(run|launch)|accelerate\.commands\.launch))( |$)"
)
WRAPPERS = re.compile(r"env|exec|time|nice|nohup|uv|poetry|run|\w+=.*")


class Placement(NamedTuple):
    # The job takes the first `nodes` of these that are free.
    slots: list[SlotRecord]
    nodes: int


def check_request(request: JobRequest) -> None:
    if not request.command:
        raise bad_usage("No command was given.", "Put it last, like: raybootstrap submit -- python train.py")
    if request.name is not None and not re.fullmatch(r"(?!(job|check|shell)-\d{8}-)\w[\w.+=-]{0,63}", request.name):
        raise bad_usage(
            f"--name {request.name!r} can't be used.", "Use up to 64 letters, digits and _ . + = -, unlike an id."
        )
    if request.launcher == "ray" and (request.nproc_per_node or request.nodes or request.hosts):
        message = "--nproc-per-node, --nodes and --hosts don't apply to a Ray driver, which places its own work."
        raise bad_usage(message, "Add --launcher torch, node or mpi, or leave them out.")
    if request.launcher in ("torch", "mpi") and (nested := _nested_launcher(request.command)):
        message = f"--launcher {request.launcher} starts one process per GPU, and `{nested}` would start more in each."
        raise bad_usage(message, "Use --launcher node, which runs it once per host; or run the script itself.")


def around_cordons(
    request: JobRequest, members: Sequence[Member], cordoned: Mapping[str, Cordon]
) -> tuple[JobRequest, list[Finding]]:
    """A job that asks for all hosts gets the others. One that names a cordoned host, and needs it, is refused."""
    able = _candidate_hosts(request, members)
    wanted = [name for name in dict.fromkeys(able) if name not in request.exclude]
    barred = [name for name in wanted if name in cordoned]
    needed = request.nodes or (len(wanted) if request.hosts else 1)
    if barred and len(wanted) - len(barred) < needed:
        message = f"The job needs {needed} of {fold(wanted)}, and {len(wanted) - len(barred)} have no cordon."
        refusal = error("job-cannot-fit", [], message, "Ask for less with --nodes or --hosts, or lift a cordon.")
        raise Failure(*(cordons.as_finding(cordoned[name], "warning") for name in barred), refusal)
    severity: Severity = "info" if request.nodes else "warning"
    notes = [cordons.as_finding(cordoned[name], severity, ", so the job runs without it") for name in barred]
    return request.model_copy(update={"exclude": (*request.exclude, *barred)}), notes


def place(request: JobRequest, members: Sequence[Member], alive: Collection[str]) -> Placement:
    by_name = {member.name: member for member in members}
    members = left_after_exclusion(request, members)
    chosen = [by_name[name] for name in dict.fromkeys(request.hosts) if name not in request.exclude]
    # A rank without a GPU can't join the others, so a CPU-only head is passed over unless it is named.
    chosen = chosen or [member for member in members if member.gpus] or list(members)
    nodes = request.nodes or len(chosen)
    wanted = request.nproc_per_node
    small = [member for member in chosen if wanted and 0 < len(member.gpus) < wanted]
    dead = [member.name for member in chosen if member.name not in alive]
    usable = [member for member in chosen if member not in small and member.name in alive]
    if len(usable) < nodes:
        reasons = [f"{member.name} has only {len(member.gpus)} GPUs" for member in small[:8]]
        reasons += [f"{fold(dead)} is not alive in Ray"] if dead else []
        each = f" with {wanted} GPUs each" if small else ""
        message = f"The job needs {nodes} hosts{each}, and {len(usable)} can take it"
        remedy = "Run `raybootstrap up` to bring hosts back. " if dead else ""
        remedy += "Ask for less with --nodes, --hosts or --nproc-per-node."
        raise Failure(error("job-cannot-fit", dead, "; ".join([message, *reasons]) + ".", remedy))
    return Placement([_slot(request, member) for member in usable], nodes)


def with_spares(request: JobRequest, members: Sequence[Member], slots: list[SlotRecord]) -> list[SlotRecord]:
    """For a job that recovers: after these slots, those on hosts that are down or cordoned now, and may come back."""
    able = _candidate_hosts(request, members)
    taken = {*request.exclude, *(slot["host"] for slot in slots)}
    rest = (member for member in members if member.name in able and member.name not in taken)
    return [*slots, *(_slot(request, one) for one in rest if not 0 < len(one.gpus) < (request.nproc_per_node or 0))]


def left_after_exclusion(request: JobRequest, members: Sequence[Member]) -> list[Member]:
    names = [member.name for member in members]
    if unknown := [name for name in (*request.hosts, *request.exclude) if name not in names]:
        raise bad_usage(f"{fold(unknown)} is not in the cluster.", f"Its hosts are {fold(names)}.")
    able = _candidate_hosts(request, members)
    if set(able) <= set(request.exclude):
        raise bad_usage("--exclude leaves no host to train on.", f"The job could use {fold(able)}.")
    return [member for member in members if member.name not in request.exclude]


def _slot(request: JobRequest, member: Member) -> SlotRecord:
    gpus = (request.nproc_per_node or len(member.gpus)) if member.gpus and request.takes_gpus else 0
    processes = request.nproc_per_node or gpus or 1
    return SlotRecord(host=member.name, address=member.address, gpus=gpus, processes=processes)


def _nested_launcher(command: Sequence[str]) -> str | None:
    words = list(command)
    while words and WRAPPERS.fullmatch(words[0]):
        words.pop(0)
    program = posixpath.basename(words[0]) if words else ""
    if program in ("sh", "bash") and len(words) > 2 and re.fullmatch(r"-\w*c", words[1]):
        parts = re.split(r"&&|;|\n", words[2])
        return next(filter(None, (_nested_launcher(_split(part)) for part in parts)), None)
    found = LAUNCHERS.match(" ".join([program, *words[1:]]))
    return found[1] if found else None


def _split(script: str) -> list[str]:
    try:
        return shlex.split(script)
    except ValueError:
        return script.split()


def _candidate_hosts(request: JobRequest, members: Sequence[Member]) -> Sequence[str]:
    """Returns the hosts that the job names, or else those with GPUs, or else all."""
    return request.hosts or [member.name for member in members if member.gpus] or [member.name for member in members]
