"""Starts and removes the cluster's container, from the bare host."""

from __future__ import annotations

import os
import re
import shlex
from typing import TypedDict

from raybootstrap.core.debug import ignoring
from raybootstrap.onhost.containers import record
from raybootstrap.onhost.containers.record import ContainerRecord
from raybootstrap.onhost.node import lifecycle as node_lifecycle
from raybootstrap.onhost.rpc.session import Session, operation
from raybootstrap.onhost.store import node_state
from raybootstrap.onhost.system import timeouts
from raybootstrap.onhost.system.files import write_private, write_record
from raybootstrap.onhost.system.refusal import Refusal

# Rootless Podman may first copy the whole image, to give its files to the user.
SECONDS = 3600
TEST_SECONDS = 120
# What an engine needs of the login, which later commands enter it without.
ENGINES_OWN = re.compile(
    r"PATH|XDG_(RUNTIME_DIR|\w+_HOME)|DOCKER_(HOST|CONTEXT|CONFIG)|CONTAINERS_\w+|APPTAINER_\w+DIR"
)


class Commands(TypedDict):
    """`model.containers.Commands` explains the fields."""

    start: str
    prepare: str
    is_running: str
    enter: str
    remove: str


@operation(2 * SECONDS, is_long=True)
def start(session: Session, *, commands: Commands, kept: ContainerRecord, python_test: str, temp_dir: str) -> None:
    """Starts a new container, in place of any that this cluster had here."""
    # Podman refuses to mount a folder that is not there, and Docker would make it root's.
    os.makedirs(os.path.expanduser(temp_dir), exist_ok=True)
    remove(session)
    _kill_bare_ray(session)
    exports = "".join(
        f"export {name}={shlex.quote(value)}\n"
        for name, value in session.login_env.items()
        if ENGINES_OWN.fullmatch(name)
    )
    # Recorded first, so that `down` finds it whenever we are interrupted.
    write_record(record.record_path(session), {**kept, "remove": exports + commands["remove"]})
    _run(exports + commands["remove"], "remove an earlier container")
    _run(exports + commands["start"], "start the container")
    with ignoring(Refusal, because="an image may lack bash, and the checks name what is then missing"):
        _run(exports + commands["prepare"], "prepare the container")
    _run(exports + commands["is_running"], "enter the container")
    # Every command goes through the script, so one that leads nowhere would break `up` and `down` too.
    try:
        _require_usable(session, exports + commands["enter"], python_test)
    except Refusal:
        _run(exports + commands["remove"], "remove the container")
        raise
    script = f'{exports}[ $# = 0 ] && exec {commands["is_running"]}\nexec {commands["enter"]} "$@"\n'
    write_private(record.script_path(session), record.signature() + script)


@operation(SECONDS, is_long=True)
def remove(session: Session, *, only_by_name: bool = False) -> None:
    """Removes the container, its entry script and its record.

    `only_by_name` is for a host that is no longer listed: its address may now be a listed host's.
    """
    script, record_file = record.script_path(session), record.record_path(session)
    if only_by_name and script.stem != session.host:
        return
    if kept := record.describe(session):
        _run(kept["remove"], "remove the container")
    script.unlink(missing_ok=True)
    record_file.unlink(missing_ok=True)


def _kill_bare_ray(session: Session) -> None:
    """Ends a node that was started without `image`. From inside the container, it could not be seen or stopped."""
    node = node_state.find(session)
    if node and node_state.is_alive(node) and (left := node_lifecycle.kill(node)):
        remedy = "They are stuck in the kernel, often on a GPU or a mount. Reboot the host."
        raise Refusal(f"these would not die: {', '.join(left)}", remedy, "processes-left")


def _require_usable(session: Session, enter: str, python_test: str) -> None:
    def passes(script: str) -> bool:
        return (
            timeouts.run(["/bin/sh", "-c", f"{enter} /bin/sh"], dict(os.environ), TEST_SECONDS, script)["status"] == 0
        )

    if not passes(f"test -w {shlex.quote(str(record.record_path(session)))}"):
        remedy = "Remove `image.user`, or set it to root. No mount may cover your home."
        raise Refusal("the container's user can't write to ~/.raybootstrap", remedy, "container-failed")
    if not passes(python_test):
        remedy = "Choose an image with Python 3.10 or later, or give its path with `python:` in the inventory."
        raise Refusal("the image has no Python with the ssl module", remedy, "python-missing")


def _run(script: str, purpose: str) -> None:
    outcome = timeouts.run(["/bin/sh", "-c", script], dict(os.environ), SECONDS)
    if outcome["status"] != 0:
        said = "\n  ".join(outcome["stderr"].strip().splitlines()[-4:]) or "it gave no reason"
        remedy = "`raybootstrap plan` prints the command. Check `image.args`, and that the image has /bin/sh."
        raise Refusal(f"the engine could not {purpose}:\n  {said}", remedy, "container-failed")
