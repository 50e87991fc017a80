"""Makes a snapshot of the files that an earlier job has left, for one that goes on in its place.

That job has none, since it succeeded or could not restart. Its checkpoint may still be on one host alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping, NamedTuple

from raybootstrap.core.checkpoints import drivers, names, streams, trial_names
from raybootstrap.core.checkpoints.contents import with_roles
from raybootstrap.core.checkpoints.kinds import Kinds
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Listing
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, file_id

# Files that are further apart are of two saves.
ONE_SAVE_NS = 120 * 10**9


class LeftOnHost(NamedTuple):
    written: Listing
    # Those that are as a restore has brought them from another host, each with that host.
    replicas: Mapping[str, str]


def manifest_of(left: Mapping[str, LeftOnHost], empty: Manifest, ranks: int) -> Manifest:
    """`empty` has what is known of the job's saves, and no files."""
    kinds = Kinds(ranks, empty.habits, empty.step_patterns)

    def kind_of(name: str) -> Kind:
        return trial_names.kind_of(trial_names.judge_of(empty, name), name, kinds)

    files: list[SavedFile] = []
    by_trial: dict[str, list[SavedFile]] = {}
    steps: dict[str, tuple[str, ...]] = {}
    save, latest_ns = 0, -ONE_SAVE_NS
    for file in sorted(_originals(left), key=lambda file: file.mtime_ns):
        kind = kind_of(file.name)
        if names.is_log(file.name) or streams.item_of(file.name):
            files.append(file._replace(role="log"))
        elif names.is_state(file.name, file.size) and not drivers.is_resumed_from(file.name, file.size):
            # Results stay with the host that has them.
            files.append(file._replace(role="older"))
        else:
            if steps.get(kind.pattern, kind.steps) != kind.steps or file.mtime_ns - latest_ns >= ONE_SAVE_NS:
                save, steps = save + 1, {}
            steps[kind.pattern], latest_ns = kind.steps, file.mtime_ns
            by_trial.setdefault(trial_names.judge_of(empty, file.name), []).append(file._replace(save=save))
    files += (file for own in by_trial.values() for file in with_roles(own, kind_of))
    return replace(empty, files=files, saved=max(0, latest_ns) / 1e9, standing="whole")


def _originals(left: Mapping[str, LeftOnHost]) -> Iterator[SavedFile]:
    """A replica goes stale as its writer goes on, so it counts only if that host is away, and no other has the name."""
    known = {name for one in left.values() for name in one.written if name not in one.replicas}
    for host, one in left.items():
        for name, stamp in one.written.items():
            is_replica = name in one.replicas and (name in known or one.replicas[name] in left)
            if not stamp.is_folder and not is_replica:
                known.add(name)
                yield SavedFile(name, *stamp, host, file_id(host, name + stamp.target, stamp.size, stamp.mtime_ns))
