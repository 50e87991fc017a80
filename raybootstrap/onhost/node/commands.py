"""Runs a user's command in the cluster's environment."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, TypedDict

from raybootstrap.core.names import CONTAINER_VARIABLE, entry_script
from raybootstrap.onhost.facts import shell
from raybootstrap.onhost.node import dashboard_relay, shell_setup
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import job_files, node_state
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.refusal import Refusal

MOST_CHARACTERS = 1 << 20


class CommandOutput(TypedDict):
    status: int | None
    output: str


class ShellVariables(TypedDict):
    env: dict[str, str]
    bin: str


class Login(TypedDict):
    """What the inventory says of a host, for where Ray is not running."""

    setup: str | None
    log_in: bool
    has_image: bool
    env: dict[str, str]


def environment(session: Session, login: Login) -> dict[str, str]:
    is_outside = login["has_image"] and CONTAINER_VARIABLE not in os.environ
    if is_outside and (Path.home() / entry_script(session.cluster, session.host)).exists():
        raise Refusal("its container has stopped, so nothing was run", "Run `raybootstrap up`.", "container-failed")
    node = node_state.find(session)
    if node and node_state.is_alive(node):
        ours = {"RAY_ADDRESS": node["head_address"], "RAYBOOTSTRAP_PYTHON": node["python"]}
        ours["RAY_API_SERVER_ADDRESS"] = dashboard_relay.url(node)
        return {**node_state.environment(node), **ours}
    env, facts = shell.capture(login["setup"], login["log_in"] and CONTAINER_VARIABLE not in os.environ)
    if facts["setup_failure"]:
        raise Refusal(f"the inventory's `setup` failed: {facts['setup_failure']}", "Run its lines by hand there.")
    return {**env, **login["env"]}


def with_rays_python(argv: list[str], env: Mapping[str, str]) -> list[str]:
    return [env.get("RAYBOOTSTRAP_PYTHON", argv[0]), *argv[1:]] if argv[0] in ("python", "python3") else argv


@operation(float("inf"), is_long=True)
def run(session: Session, *, argv: list[str], seconds: float, login: Login) -> CommandOutput:
    env = environment(session, login)
    outcome = timeouts.run(with_rays_python(argv, env), env, seconds, cwd=Path.home(), merged=True)
    text = outcome["stdout"] + outcome["stderr"]
    cut = f"({len(text) - MOST_CHARACTERS:,} earlier characters are left out)\n" if text[MOST_CHARACTERS:] else ""
    readable = text[-MOST_CHARACTERS:].encode(errors="surrogateescape").decode(errors="backslashreplace")
    return CommandOutput(status=outcome["status"], output=cut + readable)


@operation()
def shell_variables(session: Session) -> ShellVariables:
    """Returns what plain `ray status` and `ray.init()` need, and what a driver started by hand should have."""
    node = node_state.require(session)
    env, variables = node_state.environment(node), shell_setup.variables(node)
    if job_files.ray_bundles(env):
        variables["PYTHONPATH"] = env["PYTHONPATH"]
    return {"env": variables, "bin": shell_setup.program_path(node, env)}
