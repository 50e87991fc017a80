"""Makes a resumed job's Python say when it reads a note that may not belong with its save, and wait for the restart.

`sitecustomize` runs this by its path, so it imports nothing of ours. `read_watch` writes what it is to watch.
"""

import contextlib
import functools
import json
import os
import sys
import time

# The record of what it has seen lies beside the watch. Each name there has one of the marks before it.
RECORD_SUFFIX, READ, LOOKED_FOR = ".seen", "r", "l"
# The script goes on after this, so that it does not hang if nobody is there to restart it.
WAIT_SECONDS, POLL_SECONDS = 120, 0.05
MOST_LOOKUPS = 200


class ReadHook:
    def __init__(self, path: str) -> None:
        self._path, self._open = path, open
        self._looked_for: set[str] = set()
        watch = self._watch()
        self._base_names = {os.path.basename(path) for path in watch.get("files", ())}
        self._endings = tuple(watch.get("endings", ()))
        self.needs_lookups = bool(self._endings or watch.get("missing"))

    def on_open(self, path: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            self._on_use(path, is_opened=True)

    def on_lookup(self, path: object) -> None:
        self._on_use(path, is_opened=False)

    def _on_use(self, path: object, is_opened: bool) -> None:
        # The user's own call must go on, and fail in its own way.
        with contextlib.suppress(Exception):
            name = os.fsdecode(path)  # type: ignore[arg-type]
            is_watched = os.path.basename(name) in self._base_names or name.endswith(self._endings)
            if is_watched and not name.startswith(self._path) and self.note(os.path.realpath(name), is_opened):
                deadline = time.monotonic() + WAIT_SECONDS
                while os.path.realpath(name) in self._watch().get("files", ()) and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)

    def note(self, path: str, is_opened: bool) -> bool:
        """Records the use of a file if it is watched. Returns whether the script must wait."""
        if not (watch := self._watch()):
            self._base_names, self._endings = set(), ()
            return False
        if path in watch["files"] and (is_opened or path in watch["missing"]):
            self._record(READ, path)
            return True
        is_new = path not in self._looked_for and len(self._looked_for) < MOST_LOOKUPS
        may_be_a_note = path.startswith(watch["top"]) and path.endswith(self._endings)
        if is_new and may_be_a_note and (is_opened or not os.path.lexists(path)):
            self._looked_for.add(path)
            self._record(LOOKED_FOR, path)
        return False

    def _watch(self) -> dict:  # type: ignore[type-arg]
        """Is empty once training has begun."""
        try:
            with self._open(self._path, "rb") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {}

    def _record(self, mark: str, path: str) -> None:
        with self._open(self._path + RECORD_SUFFIX, "ab", 0) as file:
            file.write(os.fsencode(mark + path) + b"\0")


def _wrap_lookups(hook: ReadHook) -> None:
    """Python raises no event as it asks whether a file is there."""
    import genericpath
    import pathlib

    def noting(original):  # type: ignore[no-untyped-def]
        @functools.wraps(original)
        def lookup(*arguments: object, **options: object) -> object:
            hook.on_lookup(arguments[0] if arguments else None)
            return original(*arguments, **options)

        return lookup

    for name in ("exists", "isfile"):
        # Under both names, or it could not be pickled.
        wrapped = noting(getattr(genericpath, name))  # type: ignore[no-untyped-call]
        setattr(genericpath, name, wrapped)
        setattr(os.path, name, wrapped)
    for name in ("exists", "is_file"):
        setattr(pathlib.Path, name, noting(getattr(pathlib.Path, name)))  # type: ignore[no-untyped-call]


def install(path: str) -> None:
    watcher = ReadHook(path)
    if watcher.needs_lookups:
        _wrap_lookups(watcher)

    # Python calls this very often, and a plain function costs it least.
    def hook(event: str, arguments: tuple) -> None:  # type: ignore[type-arg]
        if event == "open":
            watcher.on_open(arguments[0], arguments[2])

    sys.addaudithook(hook)


if __name__ == "raybootstrap_read_hook":
    install(os.environ["RAYBOOTSTRAP_WATCHED_NOTES"])
