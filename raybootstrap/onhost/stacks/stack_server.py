"""Installed as `sitecustomize` for a job's Pythons, so that their stacks can be read with no right to ptrace.

One thread sleeps on a socket until it is asked. Where a stuck thread holds the GIL, faulthandler answers a signal.
It runs under any Python 3 that a job starts, and imports only built-in modules until it is asked.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SIGNAL = 61
DUMP_NAME = "raybootstrap-stacks"
# Asks only for what is cheap to tell. A caller that sends nothing gets the whole report.
BRIEF = b"b"
OFF_VARIABLE = "RAYBOOTSTRAP_NO_WITNESS"
# A process of one of our jobs has the first, and one of a job that Ray started has another.
OF_A_JOB = ("RAYBOOTSTRAP_JOB", "RAY_JOB_ID", "RAY_JOB_CONFIG_JSON_ENV_VAR")
# Their collectives are not counted.
OTHER_COLLECTIVES = ("mpi4py.MPI", "jax", "horovod", "tensorflow", "paddle")
TELLING = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RAYBOOTSTRAP_HOSTS")
# A healthy program may stay in the handler of these.
HARMLESS_ERRORS = ("StopIteration", "Empty", "TimeoutError", "BlockingIOError", "CancelledError")


def address(job: str, host: str, pid: int) -> str:
    # In the abstract namespace, so that no file is left behind. Containers may share that, and their pids.
    return f"\0raybootstrap {job} {pid} {host}"[:100]


def _listen() -> None:
    import _socket
    import _thread
    import faulthandler

    server = _socket.socket(_socket.AF_UNIX)
    server.bind(address(os.environ.get("RAYBOOTSTRAP_JOB", ""), os.environ["RAYBOOTSTRAP_HOST"], os.getpid()))
    server.listen(8)
    _thread.start_new_thread(_serve, (server, _thread.get_ident()))
    faulthandler.register(SIGNAL, os.memfd_create(DUMP_NAME), all_threads=True)


def _serve(server: "Any", main: int) -> None:
    signals, sockets = __import__("_signal"), __import__("_socket")
    # Every other signal stays the program's own to receive. By this mask the thread is recognised.
    signals.pthread_sigmask(signals.SIG_SETMASK, signals.valid_signals() - {SIGNAL})
    while True:
        try:
            connection = sockets.socket(fileno=server._accept()[0])
        except OSError:
            return
        try:
            peer = connection.getsockopt(sockets.SOL_SOCKET, sockets.SO_PEERCRED, 12)
            if int.from_bytes(peer[4:8], sys.byteorder) == os.getuid():
                (_answer_briefly if connection.recv(1) == BRIEF else _answer)(connection, sockets.MSG_NOSIGNAL, main)
        except Exception:
            # The user's program must not hear of it. Whoever asked sees no answer, and tries py-spy.
            pass
        connection.close()


def _answer(connection: "Any", flags: int, main: int) -> None:
    import json

    threads, uses_torch = list(_threads(main).values()), "torch.distributed" in sys.modules
    seen = {"threads": threads, "env": _variables(TELLING), "uses_torch": uses_torch}
    connection.sendall(json.dumps(seen).encode() + b"\n", flags)
    # Sent apart, since torch may hold the recorder's lock.
    c10d = getattr(sys.modules.get("torch._C"), "_distributed_c10d", None)
    dumps = [getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json")]
    entries = [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", [])[-1:]]
    connection.sendall(json.dumps(max(entries, key=lambda one: one["time_created_ns"], default=None)).encode(), flags)


def _answer_briefly(connection: "Any", flags: int, main: int) -> None:
    import json

    threads, known = _threads(main), getattr(sys.modules.get("threading"), "_active", {})
    ids = {ident: os.getpid() if ident == main else getattr(known.get(ident), "native_id", None) for ident in threads}
    brief = {
        "threads": list(threads.values()),
        "ids": list(ids.values()),
        "collectives": _collectives(json),
        "env": _variables((*TELLING[:-1], "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")),
        "uses_gpu": getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True,
        "uses_mpi": "mpi4py.MPI" in sys.modules,
        "uses_other_collectives": any(name in sys.modules for name in OTHER_COLLECTIVES),
        "errors": {ids[ident]: lines for ident, lines in _errors(main).items() if ids.get(ident)},
    }
    connection.sendall(json.dumps(brief).encode(), flags)


def _collectives(json: "Any") -> int:
    try:
        # The recorder reads its settings when it is first used, and the script may still be making them.
        if not sys.modules["torch.distributed"].is_initialized():
            return 0
        c10d = sys.modules["torch._C"]._distributed_c10d
        dumps = [getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json")]
        # Without its entries, the recorder's dump has only each group's counters, and takes no lock.
        groups = [group for dump in dumps if dump for group in json.loads(dump(False)).get("pg_status", {}).values()]
        return sum(max(0, int(group["last_enqueued_collective"])) for group in groups)
    except Exception:
        # It has no torch, or one with no such recorder. The other signs of progress serve.
        return 0


def _errors(main: int) -> "dict[int, list[str]]":
    """By thread: the error that it is handling, or that has ended it. One in a `finally` is not printed yet."""
    handled: dict[int, Any] = _without_gc(getattr(sys, "_current_exceptions", dict))
    errors = {ident: error[1] if isinstance(error, tuple) else error for ident, error in handled.items()}
    errors[main] = errors.get(main) or getattr(sys, "last_value", None)
    return {
        ident: _traceback(error)
        for ident, error in errors.items()
        if isinstance(error, Exception) and type(error).__name__ not in HARMLESS_ERRORS
    }


def _traceback(error: Exception) -> "list[str]":
    lines, step = [], error.__traceback__
    while step:
        code = step.tb_frame.f_code
        lines.append(f'  File "{code.co_filename}", line {step.tb_lineno}, in {code.co_name}')
        step = step.tb_next
    # Anything but plain values would run the program's own code to be shown.
    text = str(error) if all(type(argument) in (str, int) for argument in error.args) else ""
    return [
        "Traceback (most recent call last):",
        *lines[-8:],
        *f"{type(error).__name__}: {text[:900]}".splitlines()[:6],
    ]


def _threads(main: int) -> "dict[int, list[list[Any]]]":
    """By Python's id, with the main thread first. In each, the innermost frame is first."""
    stacks, own = {}, __import__("_thread").get_ident()
    for ident, top in sorted(_without_gc(sys._current_frames).items(), key=lambda thread: thread[0] != main):
        frames, frame = [], top if ident != own else None
        while frame:
            frames.append([frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name])
            frame = frame.f_back
        if frames:
            stacks[ident] = frames
    return stacks


def _without_gc(read: "Any") -> "Any":
    """Before Python 3.11.9, a garbage collection during such a reading can deadlock the process (CPython's 106883)."""
    gc, call = __import__("gc"), __import__("_operator").methodcaller("__call__")
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read()
    try:
        # No other thread runs between calls that `map` makes, so the program never sees the collector off.
        return list(map(call, (gc.disable, read, gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise


def _variables(names: "tuple[str, ...]") -> "dict[str, str]":
    return {**{name: os.environ[name] for name in names if name in os.environ}, **_rank()}


def _rank() -> "dict[str, str]":
    """For launchers that set no RANK."""
    try:
        torch = sys.modules.get("torch.distributed")
        if torch and torch.is_initialized():
            return {"RANK": str(torch.get_rank()), "WORLD_SIZE": str(torch.get_world_size())}
        with open("/proc/self/cmdline", "rb") as title:
            if b"RayTrainWorker" in title.read():
                context = sys.modules["ray.train"].get_context()
                return {"RANK": str(context.get_world_rank()), "WORLD_SIZE": str(context.get_world_size())}
    except Exception:
        # The process is then shown without a rank.
        pass
    return {}


def _run_our_module(package: str, module_name: str) -> None:
    """Runs it by its path, which leaves the job free to import any copy of raybootstrap."""
    from importlib.machinery import SourceFileLoader

    name = f"raybootstrap_{module_name}"
    path = os.path.join(os.path.dirname(__file__), f"raybootstrap/onhost/{package}/{module_name}.py")
    module = sys.modules[name] = type(sys)(name)
    SourceFileLoader(name, path).exec_module(module)


def _run_pth_files() -> None:
    """Python runs none in a folder on PYTHONPATH, which is where the job's own packages are."""
    import site

    for folder in [path for path in sys.path if os.path.dirname(path).endswith("/.raybootstrap/packages")]:
        before = list(sys.path)
        site.addsitedir(folder)
        # They were added last, where the host's own version of a package would win.
        added = [path for path in sys.path[len(before) :] if path not in before]
        sys.path[:] = [path for path in sys.path if path not in added]
        place = sys.path.index(folder) + 1
        sys.path[place:place] = added


def _is_our_code(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "raybootstrap", "onhost")) and os.path.exists(
        os.path.join(folder, "sitecustomize.py")
    )


class _UnlessInstalled:
    """Finds our code last, so that it does not hide the command line in a shell that has sourced env.sh."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "Any":
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [os.path.dirname(__file__)]) if name == "raybootstrap" else None


def _place_our_code() -> None:
    here = os.path.dirname(__file__)
    if "RAYBOOTSTRAP_NODE_DIR" not in os.environ and "RAYBOOTSTRAP_SHELL_NODE_DIR" in os.environ:
        sys.path[:] = [path for path in sys.path if not _is_our_code(path)]
        sys.meta_path.append(_UnlessInstalled)
    elif here not in sys.path:
        # A bundled Ray has taken it from its daemons, and one of those loads our plugin.
        sys.path.insert(0, here)


def _is_a_daemon_of_rays() -> bool:
    program = " ".join(getattr(sys, "orig_argv", [])[1:3])
    is_of_our_node = "RAYBOOTSTRAP_NODE_DIR" in os.environ and not any(name in os.environ for name in OF_A_JOB)
    return is_of_our_node and "/ray/" in program and "/workers/" not in program


def _run_the_sites_own() -> None:
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    # A job's Ray workers have the node's copy of our code behind the job's.
    spec = PathFinder.find_spec("sitecustomize", [path for path in later if not _is_our_code(path)])
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = type(sys)("sitecustomize")
        module.__spec__, module.__file__ = spec, spec.origin
        if spec.submodule_search_locations:
            module.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "RAYBOOTSTRAP_OUTLIVE_SIGTERM" in os.environ and "RAYBOOTSTRAP_JOB" in os.environ:
        # Ray's daemons have these blocked. A user's actor must not, or it could never terminate a child.
        _signals = __import__("_signal")
        _signals.pthread_sigmask(_signals.SIG_UNBLOCK, [_signals.SIGTERM, _signals.SIGINT])
    if "RAYBOOTSTRAP_IGNORE_SIGNALS" in os.environ and "RAYBOOTSTRAP_JOB" in os.environ and sys.version_info >= (3, 8):
        _run_our_module("executor", "signal_shield")
    if "RAYBOOTSTRAP_CLAIMS" in os.environ and sys.version_info >= (3, 8):
        _run_our_module("checkpoints", "write_hook")
    if "RAYBOOTSTRAP_RECORD_STEPS" in os.environ and not os.environ.get(OFF_VARIABLE) and sys.version_info >= (3, 8):
        _run_our_module("checkpoints", "step_hook")
        if os.path.exists(os.environ.get("RAYBOOTSTRAP_WATCHED_NOTES", "")):
            _run_our_module("checkpoints", "read_hook")
    try:
        if not os.environ.get(OFF_VARIABLE) and any(name in os.environ for name in OF_A_JOB):
            _listen()
    except Exception:
        # It must start all the same, and py-spy can still read it.
        pass
    if _is_a_daemon_of_rays():
        # Their imports make many objects and no garbage. This takes a sixth off their start.
        __import__("gc").set_threshold(50_000)
    _run_pth_files()
    _run_the_sites_own()
    _place_our_code()
