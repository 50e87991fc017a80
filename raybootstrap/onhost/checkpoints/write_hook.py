"""Makes a job's Python say which files it writes in its `--cwd`, since Linux does not say who wrote a file.

On a local disk it names only settings, source and hidden files, which the user may be editing. On shared storage it
names all, since other hosts write there unseen. `sitecustomize` runs this by its path, so it imports nothing of ours.
"""

import contextlib
import functools
import os
import sys

# Each has the path that it makes as its second argument.
NAMING_EVENTS = ("os.rename", "os.link", "os.symlink")
EVENTS = frozenset(("open", "os.mkdir", *NAMING_EVENTS))
# These hand a path to compiled code, which raises no event: the module, its function, and which argument the path is.
COMPILED_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
    ("pyarrow.fs", "copy_files", 1),
)
# Ray Train copies each checkpoint into a run's folder, which has the first. Compiled code then lists it in the second.
RAYS_MARKER, RAY_TRAINS_INDEX = ".validate_storage_marker", "checkpoint_manager_snapshot.json"


class WriteHook:
    def __init__(self, records: "list[str]", folder: str, endings: "tuple[str, ...] | None") -> None:
        """With no `endings`, every name is noted."""
        self._records, self._endings = records, endings
        self._top = os.path.join(os.path.realpath(folder), "")
        self._noted: set[str] = set()
        self._unwrapped = list(COMPILED_WRITERS)
        # A destructor may write as Python exits, when the built-in name has gone.
        self._open = open

    def on_event(self, event: str, arguments: tuple) -> None:  # type: ignore[type-arg]
        # The user's own call must go on, and fail in its own way. The host's helper may still see the write.
        with contextlib.suppress(Exception):
            if event == "open":
                self._wrap_compiled_writers()
                if arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
                    self._note_write(arguments[0])
            elif event == "os.mkdir":
                self._note_folder(os.path.realpath(os.fsdecode(arguments[0])))
            else:
                source = os.fsdecode(arguments[0]) if event == "os.rename" else ""
                self._note_naming(source, os.fsdecode(arguments[1]))

    def _wrap_compiled_writers(self) -> None:
        """Wraps those that have been imported. Each of their packages opens further files as it is imported."""
        for writer in list(self._unwrapped):
            module = sys.modules.get(writer[0])
            if module and writer[1] in vars(module):
                self._unwrapped.remove(writer)
                self._wrap(module, *writer[1:])

    def _wrap(self, module: object, name: str, place: int) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def noting(*arguments: object, **options: object) -> object:
            # It may have been given an open file, whose path is known already.
            with contextlib.suppress(Exception):
                if name == "copy_files":
                    self._note_copy(*arguments[:2])  # type: ignore[arg-type]
                else:
                    self._note_write(arguments[place])  # type: ignore[arg-type]
            return original(*arguments, **options)

        setattr(module, name, noting)

    def _note_write(self, path: "str | bytes") -> None:
        self._note(os.path.realpath(os.fsdecode(path)))

    def _note_copy(self, source: str, target: str) -> None:
        self._note_naming(os.path.realpath(source), target)
        if os.path.exists(os.path.join(os.path.dirname(target), RAYS_MARKER)):
            self._note_write(os.path.join(os.path.dirname(target), RAY_TRAINS_INDEX))

    def _note_folder(self, path: str) -> None:
        if not self._endings:
            self._note(f"{path}/." if os.path.isdir(path) else f"{path}/")

    def _note_naming(self, source: str, target: str) -> None:
        parent, name = os.path.split(os.path.abspath(target))
        path = os.path.join(os.path.realpath(parent), name)
        if not path.startswith(self._top) or os.path.islink(source) or not os.path.isdir(source):
            self._note(path)
            return
        # A save may be made in a draft folder, which is then renamed.
        for inner, _, files in os.walk(source):
            renamed = os.path.normpath(os.path.join(path, os.path.relpath(inner, source)))
            self._note_folder(renamed)
            for file in files:
                self._note(os.path.join(renamed, file))

    def _note(self, path: str) -> None:
        """Appends the name to each record, between two zero bytes, before the file is written."""
        name = path[len(self._top) :]
        if not path.startswith(self._top) or name in self._noted or name.startswith(".raybootstrap"):
            return
        if "__pycache__" not in name and (not self._endings or name.endswith(self._endings) or name.startswith(".")):
            self._noted.add(name)
            for record in self._records:
                # The other record may serve.
                with contextlib.suppress(OSError), self._open(record, "ab", 0) as file:
                    file.write(b"\0" + os.fsencode(name) + b"\0")


def install(record: str, mark: str, journal_name: str, endings: str, folder: str) -> None:
    journal = os.path.join(folder, journal_name)
    if os.path.exists(mark) or os.path.isdir(os.path.dirname(journal)):
        on_event = WriteHook([record, journal], folder, None).on_event
    elif os.path.isdir(os.path.dirname(record)):
        on_event = WriteHook([record], folder, tuple(endings.split())).on_event
    else:
        # The job has no snapshots.
        return

    # Python calls this very often, and a plain function costs it least.
    def hook(event: str, arguments: tuple) -> None:  # type: ignore[type-arg]
        if event in EVENTS:
            on_event(event, arguments)

    sys.addaudithook(hook)


if __name__ == "raybootstrap_write_hook":
    install(*os.environ["RAYBOOTSTRAP_CLAIMS"].split("::", 4))
