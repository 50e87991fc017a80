"""Makes a snapshot of the files that an earlier job has left, for one that goes on in its place.

That job has none, since it succeeded or could not restart. Its checkpoint may still be on one host alone.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from raybootstrap.core.checkpoints import drivers, end_markers, names, pointers, streams, trial_names
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.kinds import MOST_PIECES, Kinds
from raybootstrap.core.checkpoints.left_mixtures import ONE_SAVE_NS
from raybootstrap.core.checkpoints.left_saves import LeftSaves
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.result_names import RESULT, is_data
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id


class LeftOnHost(NamedTuple):
    written: Listing
    # Those that are as a restore has brought them from another host, each with that host.
    replicas: Mapping[str, str]
    # Those whose format shows that they were cut short.
    torn: Collection[str]
    # The text of each file like `latest`.
    pointers: Mapping[str, str]


def manifest_of(left: Mapping[str, LeftOnHost], known: Manifest, ranks: int, lead: str, may_be_cut: bool) -> Manifest:
    """`known` has what is known of the job's saves. `lead` is rank 0's host, if any. Raises CutSave."""
    kinds = Kinds(ranks, known.habits, known.step_patterns)

    def kind_of(name: str) -> Kind:
        return trial_names.kind_of(trial_names.judge_of(known, name), name, kinds)

    originals = list(_originals(left))
    # A job that has written no weights has cut none.
    restored = {file[:3] for file in known.files}
    may_be_cut &= any(file[:3] not in restored for file in originals if names.is_state(file.name, file.size))
    counts = Counter(kind_of(file.name).pattern for file in originals)
    torn = {(host, name) for host, one in left.items() for name in one.torn}
    with_weights = {names.folder_name(file.name) for file in originals if _is_a_checkpoint(file)}
    texts = {
        (file.writer, file.name): left[file.writer].pointers[file.name]
        for file in originals
        if file.name in left[file.writer].pointers and not names.step_folder(file.name)
    }
    files: list[SavedFile] = []
    by_trial: dict[str, list[SavedFile]] = {}
    for file in originals:
        pattern = kind_of(file.name).pattern
        # A run's folder may be named by a hash, as a sample's is.
        is_a_note = end_markers.may_close_a_save(pattern) and names.folder_name(file.name) in with_weights
        if names.is_log(file.name) or (streams.item_of(file.name) and not is_a_note):
            files.append(file._replace(role="log"))
        elif not _is_a_result(file, pattern, counts[pattern]):
            by_trial.setdefault(trial_names.judge_of(known, file.name), []).append(file)
        elif (file.writer, file.name) not in torn:
            # Results stay with the host that has them.
            files.append(file._replace(role="older"))
    for own in by_trial.values():
        saves = LeftSaves(own, kind_of)
        if lead in left:
            saves.drop_deleted(lead, known.habits)
        if may_be_cut:
            saves.drop_cut(torn, ranks if lead else 0, texts)
        files += with_roles(list(_numbered(saves.files, kind_of)), kind_of)
    for (_, pointer), text in texts.items():
        named = pointers.named_files(files, pointer, text, kind_of)
        files = pointers.with_named_as_newest(files, pointer, named) or files
    found = {file.name for file in files} if known.notes else set()
    notes = {name: note._replace(is_due=False) for name, note in known.notes.items() if name in found}
    times = [file.mtime_ns for file in files if file.is_needed] or [file.mtime_ns for file in files]
    return replace(
        known, files=files, saved=max(times, default=0) / 1e9, standing="whole", notes=notes, may_lack_a_note=False
    )


def _is_a_checkpoint(file: SavedFile) -> bool:
    return names.is_checkpoint(file.name, file.size) and not streams.item_of(file.name)


def _is_a_result(file: SavedFile, pattern: str, alike: int) -> bool:
    """`alike` counts the files of its pattern. In doubt it is a checkpoint, since a needless copy does less harm."""
    if is_data(file.name) and names.is_state(file.name, file.size) and not names.labelled_steps(file.name):
        return True
    if not names.is_state(file.name, file.size) or drivers.is_resumed_from(file.name, file.size):
        return False
    if RESULT.match(names.base_name(file.name).lower()):
        return True
    if names.SURE_SAVE_WORD.search(names.folder_name(file.name).lower()):
        return False
    is_named_as_save = names.SAVE_WORD.search(names.base_name(file.name).lower())
    return bool(names.PIECE_NUMBER.search(pattern)) and (not is_named_as_save or alike > MOST_PIECES)


def _numbered(files: Iterable[SavedFile], kind_of: Callable[[str], Kind]) -> Iterator[SavedFile]:
    """Gives each the number of its save. A new one begins after a pause, or with another step."""
    steps: dict[str, tuple[str, ...]] = {}
    save, latest_ns = 0, -ONE_SAVE_NS
    for file in sorted(files, key=lambda file: file.mtime_ns):
        kind = kind_of(file.name)
        # In `ema_99_400.pt` only the last number is the step.
        step = kind.steps if kind.is_labelled else kind.steps[-1:]
        if steps.get(kind.pattern, step) != step or file.mtime_ns - latest_ns >= ONE_SAVE_NS:
            save, steps = save + 1, {}
        steps[kind.pattern], latest_ns = step, file.mtime_ns
        yield file._replace(save=save)


def _originals(left: Mapping[str, LeftOnHost]) -> Iterator[SavedFile]:
    """A replica goes stale as its writer goes on, so it counts only if that host is away, and no other has the name."""
    seen = {name for one in left.values() for name in one.written if name not in one.replicas}
    for host, one in left.items():
        for name, stamp in one.written.items():
            is_replica = name in one.replicas and (name in seen or one.replicas[name] in left)
            if not stamp.is_folder and not is_replica:
                seen.add(name)
                yield SavedFile(name, *stamp, host, file_id(host, name + stamp.target, stamp.size, stamp.mtime_ns))
