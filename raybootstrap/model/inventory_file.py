"""An inventory as it is written. Validators raise `InvalidValue`."""

import difflib
import re
from ipaddress import IPv4Network
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.model import ssh_options
from raybootstrap.model.base import Frozen
from raybootstrap.model.catalogue import IGNORABLE_CODES

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
USER_NAME = r"[A-Za-z0-9_][\w.@\\+-]*"
HOST_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
CLUSTER_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
JUMP = rf"(?:{USER_NAME}@)?(?:\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::\d+)?"


def _matching(pattern: str, what: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InvalidValue(f"{text!r} is not {what}", remedy)
        return text

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ONE_OR_MORE = BeforeValidator(_as_list, json_schema_input_type=str | list[str])


def _joined(separator: str) -> BeforeValidator:
    def join(value: Any) -> Any:
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return separator.join(value) if is_list else value

    return BeforeValidator(join, json_schema_input_type=str | list[str])


def _subnet(text: Any) -> IPv4Network:
    try:
        if "/" in text:
            return IPv4Network(text, strict=False)
    except (TypeError, ValueError):
        pass
    raise InvalidValue(f"{text!r} is not an IPv4 subnet", "Write it like 10.78.0.0/24; a NIC goes in `interface`.")


def _byte_count(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([KMGT])(i?)B?)?", value)
    if not match:
        return value
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def ignorable(code: str) -> str:
    if code not in IGNORABLE_CODES:
        close = difflib.get_close_matches(code, IGNORABLE_CODES, n=1, cutoff=0.8)
        remedy = f"Did you mean `{close[0]}`?" if close else "`raybootstrap findings` lists those that can."
        raise InvalidValue(f"{code!r} is not a finding that can be ignored", remedy)
    return code


Text = Annotated[str, _matching(r"[^\x00]*", "text", "Remove the NUL character.")]
Line = Annotated[str, _matching(r"[^\x00\n]+", "one line of text", "Write it as in ~/.ssh/config.")]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0)]
User = Annotated[str, _matching(USER_NAME, "a user name", "Use letters, digits and . _ - @")]
Jump = Annotated[str, _joined(","), _matching(rf"{JUMP}(?:, ?{JUMP})*", "a jump host", "Write [user@]host[:port].")]
Name = Annotated[str, _matching(CLUSTER_NAME, "a usable name", "Use up to 63 letters, digits and . _ -")]
Alias = Annotated[str, _matching(HOST_NAME, "a usable name", "Use letters, digits and . _ -")]
Variable = Annotated[str, _matching(VARIABLE_NAME, "a variable's name", "Use letters, digits and _")]
Requirement = Annotated[str, _matching(r"[A-Za-z0-9][^\x00\n]*", "a requirement", "Write it like torch==2.13.0.")]
ImageName = Annotated[str, _matching(r"[^\x00\n\s-][^\x00\n]*", "an image's name", "Write it like ubuntu:24.04.")]
Mount = Annotated[
    str, _matching(r"[/~][^\x00:,]*(:[/~][^\x00:,]*(:ro)?)?", "a mount", "Write /data, /data:/mnt or /data:/mnt:ro.")
]
EngineKind = Literal["docker", "podman", "apptainer"]
Lines = Annotated[Text, _joined("\n")]
Texts = Annotated[tuple[Text, ...], ONE_OR_MORE]
Subnets = Annotated[tuple[Annotated[IPv4Network, BeforeValidator(_subnet)], ...], ONE_OR_MORE]


class Section(Frozen):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


class SshSettings(Section):
    user: User | None = Field(None, description="The login. Default: what `ssh HOST` would use.")
    port: Port | None = Field(None, description="The SSH port.")
    key: Text | None = Field(None, description="A private key file, relative to the inventory.")
    jump: Jump | None = Field(None, description="Jump hosts, as for `ssh -J`.")
    config: Text | None = Field(None, description="A file to use in place of ~/.ssh/config, as for `ssh -F`.")
    options: dict[Annotated[str, AfterValidator(ssh_options.canonical_name)], Line] = Field(
        {}, description="As for `ssh -o`."
    )


class HostSettings(Section):
    python: Text | None = Field(None, description="The Python that has Ray. Default: found.")
    setup: Lines | None = Field(None, description="Shell lines whose environment Ray and jobs inherit.")
    enter: (
        Annotated[str, _matching(r"[^\x00\n#]+", "one line of shell", "Write it like: docker exec -i train")] | None
    ) = Field(None, description="A prefix for every command on a host, to work inside a container.")
    gpus: Count | None = Field(None, description="GPUs expected on each host; 0 for a CPU cluster.")
    interface: Text | None = Field(None, description="The NIC to use. Default: chosen by test.")
    env: dict[Variable, Text] = Field({}, description="Variables for Ray and every job.")


class HostEntry(SshSettings, HostSettings):
    host: str = Field(description="A name, address or range such as gpu[01-04]; or user@host:port.")
    name: Alias | None = Field(None, description="What to call it. Default: the host.")

    @model_validator(mode="before")
    @classmethod
    def _text_is_the_host(cls, value: Any) -> Any:
        return {"host": value} if isinstance(value, str) else value


ONE_OR_MORE_HOSTS = BeforeValidator(_as_list, json_schema_input_type=str | list[str | HostEntry])


class RaySettings(Section):
    port: Port | None = Field(None, description="The head's port. Default: 6379, or the next free one.")
    dashboard_port: Port | None = Field(None, description="Default: 8265, or the next free one.")
    dashboard_host: Text = Field("127.0.0.1", description="The address that the dashboard listens on.")
    num_cpus: Count | None = Field(None, description="CPUs that Ray may schedule on each host.")
    object_store_memory: (
        Annotated[int, Field(ge=80_000_000), BeforeValidator(_byte_count, json_schema_input_type=str)] | None
    ) = Field(None, description="Bytes on each host.")
    temp_dir: Annotated[str, _matching(r"[/~][^\x00]*", "an absolute path", "Write it like /scratch/ray.")] | None = (
        Field(None, description="A local folder under which Ray gets a private one.")
    )
    args: Texts = Field((), description="More arguments for `ray start` on every host.")


class RuntimeSettings(Section):
    packages: Annotated[tuple[Requirement, ...], ONE_OR_MORE] = Field((), description="As for pip. Ray is added.")
    wheelhouse: Text | None = Field(None, description="A folder of wheels here, for hosts with no internet.")
    python: Annotated[str, _matching(r"3\.\d+(\.\d+)?", "a version", "Write it like 3.11.")] | None = Field(
        None, description="A version for uv to find or fetch. Default: the hosts' python3."
    )


class ImageSettings(Section):
    name: ImageName = Field(description="An image, or a .tar or .sif file relative to the inventory.")
    engine: EngineKind | None = Field(None, description="Default: the first that works on all hosts.")
    mounts: Annotated[tuple[Mount, ...], ONE_OR_MORE] = Field((), description="Each is SOURCE[:TARGET[:ro]].")
    args: Texts = Field((), description="More arguments for the command that starts the container.")
    user: Annotated[str, _matching(r"\w[\w.-]*(:\w[\w.-]*)?", "a user", "Write USER[:GROUP].")] | None = Field(
        None, description="Who runs in the container. Default: the login."
    )


def _text_is_the_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


NAME_OR_SETTINGS = BeforeValidator(_text_is_the_name, json_schema_input_type=str | ImageSettings)


class AwsSettings(Section):
    region: Text | None = Field(None, description="Default: that of your AWS configuration.")
    profile: Text | None = Field(None, description="A profile of your AWS configuration.")
    ssm: bool = Field(False, description="Reach the hosts through Systems Manager.")


class Ec2Settings(AwsSettings):
    tags: dict[Text, Texts] = Field({}, description="Tags that an instance must all have.")
    ids: Texts = Field((), description="Instance ids.")
    placement_group: Text | None = Field(None, description="A placement group's name.")
    address: Literal["private", "public"] = Field("private", description="The address that SSH dials.")

    @model_validator(mode="after")
    def _selects_something(self) -> "Ec2Settings":
        if not (self.tags or self.ids or self.placement_group):
            raise InvalidValue(
                "this would take every instance in the region", "Add `tags`, `ids` or `placement_group`."
            )
        return self


class HyperPodSettings(AwsSettings):
    cluster: Text = Field(description="The cluster's name or ARN.")
    groups: Texts = Field((), description="Instance groups. Default: all.")


class InventoryFile(HostSettings):
    name: Name | None = Field(None, description="The cluster's name. Default: the file's stem.")
    hosts: Annotated[tuple[HostEntry, ...], ONE_OR_MORE_HOSTS] = Field((), description="The machines.")
    ec2: Ec2Settings | None = Field(None, description="Instead of `hosts`: running EC2 instances.")
    hyperpod: HyperPodSettings | None = Field(None, description="Instead of `hosts`: a HyperPod cluster's nodes.")
    head: str | None = Field(None, description="The host that runs Ray's head. Default: the first.")
    ssh: SshSettings = Field(SshSettings(), description="How to log in to every host.")
    network: Subnets = Field((), description="The subnet or subnets to use. Default: chosen by test.")
    encrypt: bool | None = Field(None, description="TLS for Ray's own traffic. Default: only on a public network.")
    ignore: Annotated[tuple[Annotated[str, AfterValidator(ignorable)], ...], ONE_OR_MORE] = Field(
        (), description="Codes of findings that should not stop `up`."
    )
    notify: Text | None = Field(None, description="A shell line to run on events, with one JSON object on its input.")
    ray: RaySettings = Field(RaySettings(), description="Settings of `ray start`.")
    runtime: RuntimeSettings | None = Field(None, description="Instead of `python`: an environment that `up` builds.")
    image: Annotated[ImageSettings, NAME_OR_SETTINGS] | None = Field(
        None, description="A container image in which Ray and jobs run. `up` starts it on every host."
    )
