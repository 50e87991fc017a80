"""`plan --save` and `plan --from`: everything that was observed, without secrets."""

import json
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import ValidationError

from raybootstrap.core.debug import SECRET_IN_URL
from raybootstrap.core.findings import Finding, bad_usage
from raybootstrap.core.routes import Dial, Route
from raybootstrap.model.base import Frozen
from raybootstrap.model.facts import ExistingNodeState, HostFacts, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.nvidia_smi import CommandResult
from raybootstrap.model.rdma_paths import PathResult
from raybootstrap.model.variables import HIDDEN, redacted, redacted_arguments

R = TypeVar("R", bound=ExistingNodeState)


class Observation(NamedTuple):
    inventory: Inventory
    survey: Survey
    # What kept hosts from being surveyed.
    troubles: list[Finding]


class _File(Frozen):
    format: Literal[1]
    inventory: Inventory
    hosts: dict[str, HostFacts]
    dials: list[tuple[Route, Dial]]
    measured_mbit: list[tuple[Route, float]]
    nccl: dict[str, CommandResult]
    troubles: list[Finding]
    dropped: dict[str, ExistingNodeState | None] = {}
    rdma_paths: tuple[PathResult, ...] | None = None


def save(observation: Observation, path: Path) -> None:
    inventory, survey, troubles = observation
    record = _File(
        format=1,
        inventory=_without_secrets(inventory),
        hosts={name: _facts_without_secrets(facts) for name, facts in survey.hosts.items()},
        dials=list(survey.dials.items()),
        measured_mbit=list(survey.measured_mbit.items()),
        nccl=survey.nccl,
        troubles=troubles,
        dropped={name: state and _without_ssh_settings(state) for name, state in survey.dropped.items()},
        rdma_paths=survey.rdma_paths,
    )
    path.write_text(json.dumps(record.model_dump(mode="json")) + "\n")


def replay(path: Path) -> Observation:
    remedy = "Give a file that `plan --save` wrote, with this release or an earlier one."
    try:
        record = _File.model_validate(json.loads(path.read_bytes()))
    except ValidationError as problem:
        first = problem.errors()[0]
        raise bad_usage(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.", remedy) from None
    except (OSError, ValueError) as problem:
        raise bad_usage(f"{path} can't be read: {getattr(problem, 'strerror', None) or problem}.", remedy) from None
    dials, measured_mbit = dict(record.dials), dict(record.measured_mbit)
    survey = Survey(record.hosts, dials, measured_mbit, record.nccl, record.dropped, record.rdma_paths)
    return Observation(record.inventory, survey, record.troubles)


def _without_secrets(inventory: Inventory) -> Inventory:
    def cleaned(host: Host) -> Host:
        free_text = {key: HIDDEN for key in ("setup", "enter", "proxy_command") if getattr(host, key)}
        return host.model_copy(update={"env": redacted(host.env), "options": {}, **free_text})

    ray = inventory.ray.model_copy(update={"args": redacted_arguments(inventory.ray.args)})
    runtime = inventory.runtime and inventory.runtime.model_copy(update={"packages": ()})
    image = inventory.image and inventory.image.model_copy(update={"args": ()})
    hosts = tuple(map(cleaned, inventory.hosts))
    return inventory.model_copy(
        update={"hosts": hosts, "ray": ray, "runtime": runtime, "image": image, "allocation": None, "notify": None}
    )


def _facts_without_secrets(facts: HostFacts) -> HostFacts:
    runtime = facts.runtime
    if runtime and runtime.versions:
        runtime = runtime.model_copy(update={"versions": SECRET_IN_URL.sub("", runtime.versions)})
    changes = {"listener": None, "service": None, "runtime": runtime}
    return _without_ssh_settings(facts).model_copy(update=changes)


def _without_ssh_settings(state: R) -> R:
    node = state.node
    roster = tuple(Host(name=host.name, hostname=host.hostname) for host in node.roster) if node else ()
    return state.model_copy(update={"node": node and node.model_copy(update={"roster": roster})})
