"""The environment that a person has after logging in and running the inventory's `setup`."""

from __future__ import annotations

import os
import re
import shlex
from typing import TypedDict

from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.core.records import CommandOutcome
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import read_text

LOGIN_SECONDS = 8
SETUP_SECONDS = 30
LONGEST_QUOTE = 300
MARK, SETUP_MARK = "raybootstrap-environment", "raybootstrap-setup-begins"
DUMP = f"/bin/echo {MARK}; /usr/bin/env -0"
# A start-up file may redirect the shell's output, so a copy goes to the file that this variable names.
COPY_VARIABLE = "RAYBOOTSTRAP_COPY"
TO_COPY = f'2>/dev/null >>"${COPY_VARIABLE}" || :'
DUMP_AND_COPY = f"{{ {DUMP}; }} {TO_COPY}; {DUMP}"
# `setup` may hold secrets, and every user can read a command line.
SETUP_VARIABLE = "RAYBOOTSTRAP_SETUP"
RUN_SETUP = f'eval "${{{SETUP_VARIABLE}?}}"'
BOURNE_SHELLS = ("sh", "ash", "dash", "bash", "ksh", "mksh", "zsh")
OF_THIS_SESSION = re.compile(
    r"_|PS[0-4]|PROMPT_COMMAND|SHLVL|(OLD)?PWD|SSH_.*|XDG_SESSION_.*|LINES|COLUMNS|RAYBOOTSTRAP_(OUTSIDE|COPY|SETUP)"
)
RELEVANT = re.compile(
    r"(NCCL|GLOO|CUDA|TORCH|PYTORCH|FI|OMP|RAY|VLLM)_.*|(LD_LIBRARY_)?PATH|PYTHON[A-Z]+|(?i:(https?|all|no)_proxy)"
)
# These never leave the host. `model.variables` decides which of the rest are shown. A PKEY names a partition.
SECRET = re.compile(r"TOKEN|SECRET|PASSW|(?<!_P)KEY|(?i:(https?|all)_proxy)")


class ShellFacts(TypedDict):
    login_failure: str | None
    setup_failure: str | None


def capture(setup: str | None, log_in: bool) -> tuple[dict[str, str], ShellFacts]:
    """Returns the variables after a login and `setup`. Where start-up files never finish, `setup` runs without them."""
    env, facts = dict(os.environ), ShellFacts(login_failure=None, setup_failure=None)
    shell = env.get("SHELL") or "/bin/sh"
    # conda and Lmod define shell functions, so setup runs inside the login shell where it can.
    in_login_shell = bool(setup) and log_in and os.path.basename(shell) in ("bash", "zsh")
    # In the container of `image`, the home's profile would put the host's software before the image's.
    outcome, reads_profile = None, CONTAINER_VARIABLE not in env
    lines = {SETUP_VARIABLE: f"{setup}\n:"}
    if in_login_shell:
        outcome = _log_in(shell, _setup_script(f'"$PATH":{_quoted_path(env)}'), {**env, **lines}, SETUP_SECONDS)
    if log_in and not (outcome and _reached_setup(outcome)):
        interactive = outcome or _log_in(shell, _dump_for(shell), env, LOGIN_SECONDS)
        env, facts["login_failure"], reads_profile = _after_login(shell, interactive, env)
        outcome = None
    if setup:
        env, facts["setup_failure"] = _parse(outcome or _run_setup({**env, **lines}, reads_profile), env)
        env["PATH"] = _joined(env.get("PATH", os.defpath))
    return {name: value for name, value in env.items() if not OF_THIS_SESSION.fullmatch(name)}, facts


def relevant(env: dict[str, str]) -> dict[str, str]:
    """Returns the variables that bear on planning, without secrets."""
    return {
        name: "(hidden)" if value and SECRET.search(name) else value
        for name, value in env.items()
        if RELEVANT.fullmatch(name)
    }


def nccl_files(env: dict[str, str]) -> dict[str, str]:
    """Reads NCCL's configuration files, the strongest first."""
    paths = [env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]
    return {path: read_text(path) for path in paths if os.path.isfile(path)}


def _joined(*paths: str) -> str:
    return ":".join(dict.fromkeys(folder for path in paths for folder in path.split(":") if folder))


def _after_login(
    shell: str, interactive: CommandOutcome, before: dict[str, str]
) -> tuple[dict[str, str], str | None, bool]:
    """Returns the variables, why the interactive shell gave none, and whether ~/.profile can be read to its end."""
    env, failure = _parse(interactive, before)
    reads_profile = not failure
    if failure and not shell.endswith("csh"):
        # Most start-up files start tmux or another shell only when they are interactive.
        env, profile_failure = _parse(_run([shell, "-l", "-c", _dump_for(shell)], before, LOGIN_SECONDS), before)
        reads_profile = not profile_failure
    # Debian's /etc/profile drops the PATH that a plain `ssh HOST CMD` has.
    return {**env, "PATH": _joined(env.get("PATH", ""), before.get("PATH", ""))}, failure, reads_profile


def _run_setup(env: dict[str, str], reads_profile: bool) -> CommandOutcome:
    """Runs `setup` outside the login shell, after as many start-up files as will finish."""
    if not os.path.exists("/bin/bash"):
        return _run(["/bin/sh", "-e", "-c", f"{RUN_SETUP}\n{DUMP_AND_COPY}"], env, SETUP_SECONDS)
    # /etc/profile defines `module`, and resets PATH.
    script = _setup_script(_quoted_path(env))
    with_profiles = [["-l", "-c", script]] * reads_profile + [["--norc", "-c", f". /etc/profile\n{script}"]]
    for arguments in with_profiles:
        outcome = _run(["/bin/bash", *arguments], env, SETUP_SECONDS)
        if _reached_setup(outcome):
            return outcome
    return _run(["/bin/bash", "--norc", "-c", script], env, SETUP_SECONDS)


def _setup_script(path: str) -> str:
    # With `eval`, zsh meets a syntax error in `setup` only after it has printed the mark.
    mark = f"/bin/echo {SETUP_MARK}"
    return f"{mark} {TO_COPY}; {mark}; PATH={path}; trap 'exit $?' ERR; {RUN_SETUP}; {DUMP_AND_COPY}"


def _dump_for(shell: str) -> str:
    return DUMP_AND_COPY if os.path.basename(shell) in BOURNE_SHELLS else DUMP


def _run(argv: list[str], env: dict[str, str], seconds: float, longer_if_busy: bool = False) -> CommandOutcome:
    """Runs a shell. The copy of our script's output, if it could write one, stands in for its standard output."""
    with timeouts.scratch_file() as copy:
        # Not by getpid(), which names another process where /proc belongs to an outer PID namespace.
        with_copy = {**env, COPY_VARIABLE: f"{os.path.realpath('/proc/self')}/fd/{copy.fileno()}"}
        outcome = timeouts.run(argv, with_copy, seconds, longer_if_busy=longer_if_busy)
        copied = os.fsdecode(copy.read())
    if f"{MARK}\n" in copied or f"{MARK}\n" not in outcome["stdout"]:
        outcome["stdout"] = copied or outcome["stdout"]
    return outcome


def _quoted_path(env: dict[str, str]) -> str:
    return shlex.quote(env.get("PATH", os.defpath))


def _reached_setup(outcome: CommandOutcome) -> bool:
    return SETUP_MARK in outcome["stdout"]


def _log_in(shell: str, script: str, env: dict[str, str], seconds: float) -> CommandOutcome:
    name = os.path.basename(shell)
    if name.endswith("csh"):
        # With -c, csh does not count itself interactive. A leading dash makes it a login shell.
        typed = f"unset savehist\n{script}\n"
        return timeouts.run([f"-{name}", "-i"], env, seconds, stdin=typed, executable=shell, longer_if_busy=True)
    return _run([shell, "-l", "-i", "-c", script], env, seconds, longer_if_busy=True)


def _parse(outcome: CommandOutcome, fallback: dict[str, str]) -> tuple[dict[str, str], str | None]:
    _, mark, dump = outcome["stdout"].rpartition(f"{MARK}\n")
    if mark and "\0" in dump:
        pairs = (entry.partition("=") for entry in dump.split("\0")[:-1])
        return {name: value for name, _, value in pairs}, None
    noise = ("job control", "terminal process group")
    lines = [line for line in outcome["stderr"].splitlines() if not any(word in line for word in noise)]
    said = [line[:LONGEST_QUOTE] for line in lines if line.strip() not in ("", "exit", "logout")][-3:]
    ending = "it did not finish in time" if outcome["status"] is None else f"it ended with status {outcome['status']}"
    return fallback, "; ".join([ending, *said])
