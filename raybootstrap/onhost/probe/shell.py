"""The environment that a person has after logging in and running the inventory's `setup`."""

from __future__ import annotations

import os
import re
import shlex
from typing import TypedDict

from raybootstrap.core.records import CommandOutcome
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import read_text

LOGIN_SECONDS = 8
SETUP_SECONDS = 30
MARK = "raybootstrap-environment"
DUMP = f"/bin/echo {MARK}; /usr/bin/env -0"
OF_THIS_SESSION = re.compile(
    r"_|PS[0-4]|PROMPT_COMMAND|SHLVL|(OLD)?PWD|SSH_.*|XDG_SESSION_.*|LINES|COLUMNS|RAYBOOTSTRAP_OUTSIDE"
)
RELEVANT = re.compile(
    r"(NCCL|GLOO|CUDA|TORCH|PYTORCH|FI|OMP|RAY|VLLM)_.*|(LD_LIBRARY_)?PATH|PYTHON[A-Z]+|(?i:(https?|all|no)_proxy)"
)
SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|(?i:(https?|all)_proxy)")


class ShellFacts(TypedDict):
    login_failure: str | None
    setup_failure: str | None


def capture(setup: str | None, log_in: bool) -> tuple[dict[str, str], ShellFacts]:
    env, facts = dict(os.environ), ShellFacts(login_failure=None, setup_failure=None)
    shell = env.get("SHELL") or "/bin/sh"
    # What plain `ssh HOST CMD` has. Debian's /etc/profile drops it.
    before = env.get("PATH", "")
    # conda and Lmod define shell functions, so setup runs inside the login shell where it can.
    together = bool(setup) and log_in and os.path.basename(shell) in ("bash", "zsh")
    if log_in and not together:
        env, facts["login_failure"] = _parse(_log_in(shell, "", env, LOGIN_SECONDS), env)
        env["PATH"] = _joined(env.get("PATH", ""), before)
    if setup:
        script = f"trap 'exit $?' ERR\n{setup}\n"
        if together:
            outcome = _log_in(shell, f'PATH="$PATH":{shlex.quote(before)}\n{script}', env, SETUP_SECONDS)
        elif os.path.exists("/bin/bash"):
            # /etc/profile defines `module`, and resets PATH.
            script = f"PATH={shlex.quote(env.get('PATH', os.defpath))}\n{script}"
            outcome = timeouts.run(["/bin/bash", "-l", "-c", script + DUMP], env, SETUP_SECONDS)
        else:
            outcome = timeouts.run(["/bin/sh", "-e", "-c", f"{setup}\n{DUMP}"], env, SETUP_SECONDS)
        env, facts["setup_failure"] = _parse(outcome, env)
        env["PATH"] = _joined(env.get("PATH", os.defpath))
    return {name: value for name, value in env.items() if not OF_THIS_SESSION.fullmatch(name)}, facts


def relevant(env: dict[str, str]) -> dict[str, str]:
    """The variables that bear on planning, without secrets."""
    return {
        name: "(hidden)" if value and SECRET.search(name) else value
        for name, value in env.items()
        if RELEVANT.fullmatch(name)
    }


def nccl_files(env: dict[str, str]) -> dict[str, str]:
    """NCCL's configuration files, the strongest first."""
    paths = [env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]
    return {path: read_text(path) for path in paths if os.path.isfile(path)}


def _joined(*paths: str) -> str:
    return ":".join(dict.fromkeys(folder for path in paths for folder in path.split(":") if folder))


def _log_in(shell: str, script: str, env: dict[str, str], seconds: float) -> CommandOutcome:
    name = os.path.basename(shell)
    if name.endswith("csh"):
        # With -c, csh does not count itself interactive. A leading dash makes it a login shell.
        typed = f"unset savehist\n{DUMP}\n"
        return timeouts.run([f"-{name}", "-i"], env, seconds, stdin=typed, executable=shell, longer_if_busy=True)
    return timeouts.run([shell, "-l", "-i", "-c", script + DUMP], env, seconds, longer_if_busy=True)


def _parse(outcome: CommandOutcome, fallback: dict[str, str]) -> tuple[dict[str, str], str | None]:
    _, mark, dump = outcome["stdout"].rpartition(f"{MARK}\n")
    if mark and "\0" in dump:
        pairs = (entry.partition("=") for entry in dump.split("\0")[:-1])
        return {name: value for name, _, value in pairs}, None
    if outcome["status"] is None:
        return fallback, "it did not finish in time"
    noise = ("job control", "terminal process group")
    lines = [line for line in outcome["stderr"].splitlines() if not any(word in line for word in noise)]
    said = [line for line in lines if line.strip() not in ("", "exit", "logout")][-3:]
    return fallback, "; ".join([f"it ended with status {outcome['status']}", *said])
