"""One test machine: its own network, hostname, processes, home and /tmp."""

import os
import select
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

from tests.bed import thrift

CHECKOUT = Path(__file__).resolve().parents[2]
PYTHON_BIN = Path(sys.executable).parent
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
USER, UID, HOME = "trainer", 4242, "/home/trainer"
UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def why_unavailable():
    """None if test machines can be made here, else the reason."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "test hosts need root on Linux"
    for program in ("unshare", "nsenter", "ip", "tc", "nft", "sshd", "ssh", "tcsh"):
        if not any(Path(folder, program).exists() for folder in SYSTEM_PATH.split(":")):
            return f"test hosts need {program}, which tests/run installs"
    attempt = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return f"namespaces are not available: {attempt.stderr.strip()}" if attempt.returncode else None


def _closed_ancestor(path):
    return next((p for p in reversed(Path(path).parents) if not p.stat().st_mode & stat.S_IXOTH), None)


class Machine:
    def __init__(self, name, root, *, shell="/bin/bash", sees_checkout=False, sees=(), mounts=None, names=""):
        self.name, self.root = name, root
        self.home = root / "home" / USER
        self._visible = [Path(sys.base_prefix), Path(sys.prefix), *sees]
        if sees_checkout:
            self._visible.insert(0, CHECKOUT)
        self._mounts = mounts or {}
        for folder in ("etc", "tmp", "var-tmp", "opt", f"home/{USER}"):
            (root / folder).mkdir(parents=True)
        for folder in ("tmp", "var-tmp"):
            (root / folder).chmod(0o1777)
        os.chown(self.home, UID, UID)
        etc = {
            "passwd": "root:*:0:0::/root:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\n"
            f"{USER}:*:{UID}:{UID}::{HOME}:{shell}\n",
            "group": f"root:x:0:\ntty:x:5:\n{USER}:x:{UID}:\nnogroup:x:65534:\n",
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {name}\n{names}",
            "resolv.conf": "nameserver 127.0.0.1\n",
        }
        for file, text in etc.items():
            (root / "etc" / file).write_text(text)
        # Without this file, Ray's head asks cloud metadata addresses where it is.
        self.write("ray_bootstrap_config.yaml", "provider: {type: local}\n")
        self.boot()

    def _boot_script(self):
        keep = {str(path): path for path in self._visible} | self._mounts
        private = {"/home": "home", "/tmp": "tmp", "/var/tmp": "var-tmp", "/opt": "opt"}
        private |= {f"/etc/{file.name}": f"etc/{file.name}" for file in (self.root / "etc").iterdir()}
        binds = [(self.root / source, target) for target, source in private.items()]
        binds += [(source, target) for target, source in keep.items() if not target.startswith("/usr")]
        hidden = {CHECKOUT} | {_closed_ancestor(path) for path in self._visible} - {None}
        steps = [["hostname", self.name], ["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"]]
        steps += [["mount", "-t", "sysfs", "sysfs", "/sys"], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        # Sources are parked under /run first, because the later mounts cover them.
        for index, (source, _) in enumerate(binds):
            steps += [["mkdir" if source.is_dir() else "touch", f"/run/.{index}"]]
            steps += [["mount", "--bind", str(source), f"/run/.{index}"]]
        for folder in sorted(hidden, reverse=True):
            steps += [["mount", "-t", "tmpfs", "-o", "mode=755", "hidden", str(folder)]]
        for index, (source, target) in enumerate(binds):
            steps += [["mkdir", "-p", target]] if source.is_dir() else []
            steps += [["mount", "--move", f"/run/.{index}", target]]
        steps += [*thrift.boot_steps, ["mkdir", "/run/sshd"], ["ip", "link", "set", "lo", "up"], ["echo", "booted"]]
        # The shell stays as process 1 and reaps orphans. It ends, with all the rest, when our pipe closes.
        return "set -e; umask 022\n" + "\n".join(map(shlex.join, steps)) + "\ncat >/dev/null; exit"

    def boot(self):
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-c", self._boot_script()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": SYSTEM_PATH},
            cwd="/",
            start_new_session=True,
        )
        assert self._holder.stdout.readline() == b"booted\n", f"{self.name} did not boot"
        self.pid = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())

    @property
    def has_power(self):
        return self._holder.poll() is None

    def cut_power(self):
        if self.has_power:
            init = os.pidfd_open(self.pid)
            self._holder.send_signal(signal.SIGKILL)
            self._holder.communicate()
            select.select([init], [], [], 30)
            os.close(init)

    def empty_tmp(self):
        """As some systems do at each boot. The power must be off."""
        shutil.rmtree(self.root / "tmp")
        (self.root / "tmp").mkdir()
        (self.root / "tmp").chmod(0o1777)

    def command(self, argv, *, root=False, env=None, cwd=HOME):
        """The words that run argv on this machine, in a clean environment."""
        login = [] if root else ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        variables = {"PATH": SYSTEM_PATH, "HOME": HOME, "USER": USER, "LANG": "C.UTF-8", **(env or {})}
        settings = [f"{name}={value}" for name, value in variables.items()]
        enter = ["nsenter", "-t", str(self.pid), "-a", *login, "env", "-i", "-C", str(cwd), *settings]
        return [*enter, *map(str, argv)]

    def run(self, argv, *, timeout=600, stdin="", **how):
        return subprocess.run(self.command(argv, **how), capture_output=True, text=True, timeout=timeout, input=stdin)

    def start(self, argv, **how):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(argv, **how), text=True, start_new_session=True, **pipes)

    def sh(self, script, *, root=True):
        done = self.run(["sh", "-ec", script], root=root)
        assert done.returncode == 0, f"{self.name}: {script}\n{done.stderr}"
        return done.stdout

    def write(self, path, text, mode=0o644):
        """Writes a file under the login's home, and returns its path as the machine sees it."""
        file = self.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        for owned in [file, *file.parents[: len(Path(path).parts) - 1]]:
            os.chown(owned, UID, UID)
        return f"{HOME}/{path}"

    def processes(self, word=""):
        """The command lines of the login's live processes, apart from SSH sessions."""
        rows = self.run(["ps", "-ww", "-u", str(UID), "-o", "stat=,args="], root=True).stdout.splitlines()
        commands = [row.split(None, 1)[1] for row in rows if not row.startswith("Z")]
        return [command for command in commands if not command.startswith("sshd") and word in command]
