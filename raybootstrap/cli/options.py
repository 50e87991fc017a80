"""Options that several commands share. Nothing heavy is imported here, so that --help is quick."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from raybootstrap.core import durations

File = Annotated[Path | None, Argument(help="The inventory; the same as -i.", show_default=False)]
JobId = Annotated[str | None, Argument(help="Its id or name. Default: the newest.", show_default=False)]
Hosts = Annotated[str | None, Option(help="Only these hosts, like gpu[01-02],gpu05.")]
HostList = Annotated[list[str], Argument(metavar="HOSTS", help="Like gpu03, or 'gpu[03-04]'.")]
Env = Annotated[
    list[str] | None,
    Option(metavar="K[=V]", help="Set a variable. For a secret, give K alone, to take your shell's value."),
]
Packages = Annotated[
    list[str] | None, Option("--with", metavar="REQUIREMENT", help="A package or wheel, for this job alone.")
]
Requirements = Annotated[list[Path] | None, Option(metavar="FILE", help="A requirements file, for this job alone.")]
Group = Annotated[str | None, Option(help="The group to take from an Ansible inventory.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log each remote call and each ignored error.")]
Force = Annotated[bool, Option("--force", help="Stop running jobs that are in the way.")]


def time_option(help: str, least: float = 0, unit: str = "s") -> Any:
    """Makes an option that takes a time, like 90s or 1h30m. Its value, `least` and a bare number are in `unit`."""

    def parse(given: str | float) -> float:
        count = durations.parse(str(given), unit)
        if count is None:
            raise BadParameter(f"{given!r} is not a time. Write it like 90, 90s, 15m or 1h30m.")
        if count < least:
            raise BadParameter(f"{given} is less than {least:g}{unit}.")
        return count

    return Option(parser=parse, metavar="TIME", help=help)


class Launcher(str, Enum):
    ray = "ray"
    torch = "torch"
    node = "node"
    mpi = "mpi"


class Device(str, Enum):
    cuda = "cuda"
    cpu = "cpu"

    def as_literal(self) -> Literal["cuda", "cpu"]:
        return "cuda" if self is Device.cuda else "cpu"


class Backend(str, Enum):
    nccl = "nccl"
    gloo = "gloo"

    def as_literal(self) -> Literal["nccl", "gloo"]:
        return "nccl" if self is Backend.nccl else "gloo"


@dataclasses.dataclass
class Common:
    inventory: Annotated[
        Path | None, Option("--inventory", "-i", help="The inventory. Default: that of the last `up`.")
    ] = None
    group: Group = None
    json: AsJson = False
    accept_new_host_keys: Annotated[
        bool, Option("--accept-new-host-keys", help="Trust, and record, hosts that are not in known_hosts.")
    ] = False
    verbose: Verbose = False


class TellsWhatWasTyped:
    """A group of options for which one that is typed with its default value differs from one that is left out."""

    typed: Sequence[str] = ()


@dataclasses.dataclass
class JobOptions(TellsWhatWasTyped):
    job_file: Annotated[Path | None, Option("--file", "-f", help="Read the command and options from a YAML file.")] = (
        None
    )
    launcher: Annotated[
        Launcher, Option(metavar="NAME", help="ray: once, as a driver. torch, mpi: once per GPU. node: once per host.")
    ] = Launcher.ray
    nproc_per_node: Annotated[int | None, Option(min=1, help="Ranks on each host. Default: its GPUs, or 1.")] = None
    nodes: Annotated[int | None, Option(min=1, help="Use only this many hosts: the first that are free.")] = None
    hosts: Hosts = None
    exclude: Annotated[list[str] | None, Option(metavar="HOSTS", help="Do not use these hosts.")] = None
    working_dir: Annotated[Path | None, Option(help="The folder to ship. Default: this one.")] = None
    cwd: Annotated[str | None, Option(help="Run in a folder that is on the hosts, and ship nothing.")] = None
    env: Env = None
    env_file: Annotated[list[Path] | None, Option(help="Read variables from a file of K=V lines.")] = None
    max_restarts: Annotated[int, Option(min=0, help="Restart up to N times. With --recover: N extra tries.")] = 0
    timeout: Annotated[float | None, time_option("Stop the job after this long, like 90s or 1h30m.", 1)] = None
    diagnose_after: Annotated[float, time_option("Log a diagnosis if it is stuck or silent this long. 0: never.")] = 300
    hang_timeout: Annotated[
        float | None, time_option("Fail it after this long with no progress. 0: never. With --recover: 30m.")
    ] = None
    recover: Annotated[
        bool,
        Option("--recover/--no-recover", show_default=False, help="Restart after a fault, a hang or a lost host."),
    ] = False
    lost_after: Annotated[float, time_option("With --recover: give up on a host that is silent this long.", 5)] = 20
    notify: Annotated[str | None, Option(metavar="CMD", help="A shell line to run on events, with JSON as input.")] = (
        None
    )
    name: Annotated[str | None, Option(help="A name to use in place of the job's id.")] = None
    after: Annotated[str | None, Option(metavar="JOB", help="Start once that job has succeeded.")] = None
    checkpoints: Annotated[
        str | None,
        Option(metavar="PATH", help="Copy only this path to other hosts, so that the job can resume from it."),
    ] = None
    packages: Packages = None
    requirements: Requirements = None
    runtime_env: Annotated[
        Path | None, Option(metavar="FILE", help="A Ray runtime env, as `ray job submit` takes it.")
    ] = None
    runtime_env_json: Annotated[str | None, Option(metavar="JSON", help="The same, as JSON.")] = None
    # So that a line for `ray job submit` needs no other change. The cluster is the inventory's.
    address: Annotated[str | None, Option(hidden=True)] = None


@dataclasses.dataclass
class ShellOptions:
    gpus: Annotated[int, Option(min=0, metavar="N", help="Reserve N GPUs until you leave.")] = 0
    working_dir: Annotated[
        Path | None, Option(help="The folder to ship. Default: this one, with --gpus or if CMD names a file in it.")
    ] = None
    cwd: Annotated[str | None, Option(help="Start in a folder that is on the host, and ship nothing.")] = None
    env: Env = None
    packages: Packages = None
    requirements: Requirements = None


@dataclasses.dataclass
class Deadlines:
    backend: Annotated[Backend | None, Option(help="gloo tests the network on CPUs. Default: nccl.")] = None
    import_timeout: Annotated[float, time_option("Time for a rank to import torch.", 0.1)] = 300
    init_timeout: Annotated[float | None, time_option("Time for all ranks to connect.", 0.1)] = None
    collective_timeout: Annotated[float | None, time_option("Time for a collective at one size.", 0.1)] = None


@dataclasses.dataclass
class CheckScope:
    hosts: Hosts = None
    env: Env = None
    max_bytes: Annotated[int, Option(min=4, help="The largest message. All-reduce always reaches 16 MiB.")] = 1 << 30
    budget: Annotated[float, time_option("Try larger messages for at most this long.")] = 30
    pairs: Annotated[bool, Option("--pairs", help="Measure every pair of hosts, and draw the matrix.")] = False
    min_busbw: Annotated[float | None, Option(min=0, help="Fail under this all-reduce busbw, in GB/s.")] = None
    rails: Annotated[bool, Option("--rails", help="Test each RDMA port by itself, after the quick check.")] = False


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Expands each dataclass parameter of a command into one typer option for each of its fields."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [parameter for parameter in parameters if parameter.name not in groups]
    flat += [field for group in reversed(groups.values()) for field in inspect.signature(group).parameters.values()]
    if not (wants_context := any(parameter.name == "context" for parameter in flat)):
        flat.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context))

    @functools.wraps(command)
    def regroup(**values: Any) -> Any:
        context = values["context"] if wants_context else values.pop("context")
        for name, group in groups.items():
            keys = [field.name for field in dataclasses.fields(group)]
            values[name] = group(**{key: values.pop(key) for key in keys})
            if issubclass(group, TellsWhatWasTyped):
                values[name].typed = [key for key in keys if context.get_parameter_source(key).name != "DEFAULT"]
        return command(**values)

    signature = inspect.Signature([parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat])
    regroup.__signature__ = signature  # type: ignore[attr-defined]
    regroup.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regroup
