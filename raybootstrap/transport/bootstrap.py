"""The bytes that turn a plain `sh` on a host into our agent."""

import functools
import json
import marshal
import posixpath
import re
import shlex
import sys
import threading
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path

from raybootstrap.core.names import entry_script
from raybootstrap.model.inventory import Host
from raybootstrap.onhost.system import code_cache

# Any login shell, tcsh and fish too, reads this alike. `read` takes one line and leaves the rest.
SHELL_SCRIPT = 'IFS= read -r line; eval "$line"'
SHELL_COMMAND = ["/bin/sh", "-c", SHELL_SCRIPT]
# These also travel compiled, for hosts with this machine's version of Python.
OF_EVERY_PLAN = re.compile(
    r"/onhost/(probe|facts)/|/(__init__|cordon_store|cordons|daemons|debug|dial|files|findings|health_files"
    r"|host_ranges|listener|invalid_value|names|node_state|processes|readings|records|refusal|report|codec|connection"
    r"|frames"
    r"|server|session|timeouts)\."
)
REQUIREMENTS = """import sys
try: import _ssl
except ImportError: sys.exit(99)
sys.version_info < (3, 8) and sys.exit(99)"""
PROGRAM = REQUIREMENTS + "\nexec(sys.stdin.buffer.read({size}))"
NO_PYTHON = "raybootstrap-found-no-python"
# Or each host's thread would pack it anew.
_packing = threading.Lock()


def greeting(cluster: str, host: Host, python: str | None, has_image: bool = False) -> bytes:
    with _packing:
        loader, packed = _payload()
    script = _script(PROGRAM.format(size=len(loader)), python, host.setup)
    one_line = shlex.quote(script.replace("\\", "\\\\").replace("\n", "\\n"))
    identity = json.dumps({"cluster": cluster, "host": host.name})
    entry = _entry_if_running(entry_script(cluster, host.name)) if has_image else _entry(host.enter)
    parts = [entry.encode(), f'eval "$(printf %b {one_line})"\n'.encode(), loader, b"%d\n" % len(packed), packed]
    return b"".join([*parts, identity.encode(), b"\n"])


def python_test(host: Host) -> str:
    """Returns a script for `sh` that fails where the agent would find no Python."""
    return _script(REQUIREMENTS, host.python, host.setup)


def _script(program: str, python: str | None, setup: str | None) -> str:
    values = {"program": program, "python": python or "", "setup": setup or "", "no_python": NO_PYTHON}
    assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    return assignments + Path(__file__).with_name("bootstrap.sh").read_text()


def _entry(enter: str | None) -> str:
    """Returns a line that starts the same shell again, through `enter`.

    Its $0 names the namespaces and the shell outside.
    """
    outside = '"$(readlink /proc/self/ns/net /proc/self/ns/pid /proc/self/ns/mnt) $$"'
    inner = shlex.join(["/bin/sh", "-c", f'export RAYBOOTSTRAP_OUTSIDE="$0"; {SHELL_SCRIPT}'])
    return f"{enter} {inner} {outside}; exit\n" if enter else ""


def _entry_if_running(script: str) -> str:
    """Enters the container of `image`. Where none runs, as before `up` or after `down`, it stays on the bare host."""
    # The host may have had another name in the inventory when its container was started.
    signature, folder = '"# $(uname -n) $(cat /proc/sys/kernel/random/boot_id)"', shlex.quote(posixpath.dirname(script))
    search = f'grep -lsxF {signature} "$HOME"/{folder}/*.sh </dev/null'
    find, enter = f'script="$HOME"/{shlex.quote(script)}; [ -e "$script" ] || script=$({search})', 'sh "$script"'
    return f"{find}; if {enter} </dev/null >/dev/null 2>&1; then {_entry(enter).strip()}; fi; {SHELL_SCRIPT}\n"


@functools.cache
def code_digest() -> str:
    """Names the folder in which hosts keep this code."""
    return code_cache.digest_of(_sources())


@functools.cache
def _sources() -> dict[str, str]:
    package = Path(__file__).parents[1]
    files = sorted(file for name in ("core", "onhost", "job") for file in (package / name).rglob("*.py"))
    sources = {file.relative_to(package.parent).as_posix(): file.read_text(encoding="utf-8") for file in files}
    return {**sources, "raybootstrap/__init__.py": ""}


@functools.cache
def _payload() -> tuple[bytes, bytes]:
    package, sources = Path(__file__).parents[1], _sources()
    compiled = {
        name: marshal.dumps(SourceFileLoader(name, str(package.parent / name)).get_code(name))
        for name in sources
        if OF_EVERY_PLAN.search(name)
    }
    # Version 4 of the format is read by every Python 3 that may be there.
    packed = marshal.dumps((sources, sys.implementation.cache_tag, compiled), 4)
    return sources["raybootstrap/onhost/rpc/loader.py"].encode(), zlib.compress(packed)
