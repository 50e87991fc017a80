"""Makes a job's Python say which settings, source and hidden files it writes in its `--cwd`.

The user may be editing others there, and Linux does not say who wrote a file. `sitecustomize` runs this by its path,
so it imports nothing of ours.
"""

import os
import sys

# Each has the path that it makes as its second argument.
NAMING_EVENTS = ("os.rename", "os.link", "os.symlink")
EVENTS = frozenset(("open", *NAMING_EVENTS))


def install(record: str, folder: str, endings: "tuple[str, ...]") -> None:
    """Appends each such name to `record`, between two zero bytes, before the file is written."""
    # A destructor may write as Python exits, when the built-in name has gone.
    open_file = open
    top, noted = os.path.join(os.path.realpath(folder), ""), set()

    def note(path: str) -> None:
        name = path[len(top) :]
        is_in_doubt = name.endswith(endings) or (name.startswith(".") and not name.startswith(".raybootstrap"))
        if path.startswith(top) and is_in_doubt and name not in noted and "__pycache__" not in name:
            with open_file(record, "ab", 0) as file:
                file.write(b"\0" + os.fsencode(name) + b"\0")
            noted.add(name)

    def note_naming(source: str, target: str) -> None:
        parent, name = os.path.split(os.path.abspath(target))
        path = os.path.join(os.path.realpath(parent), name)
        note(path)
        if path.startswith(top) and not os.path.islink(source):
            # A save may be made in a draft folder, which is then renamed.
            for inner, _, files in os.walk(source):
                for file in files:
                    note(os.path.normpath(os.path.join(path, os.path.relpath(inner, source), file)))

    def hook(event: str, arguments: tuple) -> None:  # type: ignore[type-arg]
        if event not in EVENTS:
            return
        try:
            if event != "open":
                source = os.fsdecode(arguments[0]) if event == "os.rename" else ""
                note_naming(source, os.fsdecode(arguments[1]))
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
                note(os.path.realpath(os.fsdecode(arguments[0])))
        except Exception:
            # The user's own call must go on, and fail in its own way. The file is then judged by where it lies.
            pass

    sys.addaudithook(hook)


if __name__ == "raybootstrap_write_hook":
    _record, _endings, _folder = os.environ["RAYBOOTSTRAP_CLAIMS"].split("::", 2)
    # Without that folder the job has no snapshots, as on shared storage.
    if os.path.isdir(os.path.dirname(_record)):
        install(_record, _folder, tuple(_endings.split()))
