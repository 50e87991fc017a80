"""In a restore: what a user's changes to the job's files mean for its snapshots."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Mapping, Sequence

from raybootstrap.core.checkpoints import footprint, names, resuming, rollback
from raybootstrap.core.checkpoints.snapshots import Manifest
from raybootstrap.onhost.checkpoints.surveying import Survey


def with_edits(manifest: Manifest, surveys: Mapping[str, Survey]) -> Manifest:
    """Puts the user's edit of one of its settings or source files in place of the job's version.

    If the host of the edit wrote a file of that name, the edit is of that one alone.
    """
    files = manifest.files
    for host, survey in surveys.items():
        edits, ownership = survey["edits"], survey["ownership"]
        # On a host that the job had left before this snapshot, the edit is of an earlier version.
        if not edits or not ownership or tuple(ownership["order"]) < manifest.order[:-1]:
            continue
        own = {file.name for file in manifest.files if file.writer == host}
        files = [
            resuming.as_edited(file, *edits[file.name])
            if file.name in edits and (file.writer == host or file.name not in own)
            else file
            for file in files
        ]
    return manifest if files is manifest.files else replace(manifest, files=files)


def with_logs(manifest: Manifest, surveys: Mapping[str, Survey], touched: set[str], is_shared_cwd: bool) -> Manifest:
    """Counts the notes and lists that others may add to as logs, which a restore leaves as they are."""
    if is_shared_cwd:
        return resuming.as_logs(manifest, footprint.notes_apart_from(manifest, touched))
    has_neighbours = any(survey["other_job"] for survey in surveys.values())
    return resuming.as_logs(manifest, resuming.lists_that_stay(manifest, has_neighbours))


def changed_file(manifests: Sequence[Manifest], touched: Collection[str]) -> str | None:
    """Names a file of the newest snapshot that somebody else has replaced or deleted, if there is one."""
    return next((file.name for manifest in manifests[:1] for file in manifest.needed if file.name in touched), None)


def rolled_back(
    newest: Manifest,
    surveys: Mapping[str, Survey],
    touched: Collection[str],
    heirs: Mapping[str, str],
    order: tuple[int, ...],
) -> Manifest | None:
    """Returns the snapshot less what the user has deleted, if that was its latest save, and nothing was replaced.

    `heirs` maps its hosts to those that had their ranks last. In a shared folder all hosts see a deletion anyway.
    """
    main = rollback.main_file(newest)
    survey = surveys.get(heirs.get(main.writer, "")) if main else None
    if not main or not survey or not survey["ownership"] or survey["ownership"]["is_shared"]:
        return None
    # A pointer like `latest` may have been edited to name the save before.
    written = set(touched).difference(survey["edits"], *(other["deleted"] for other in surveys.values()))
    has_new_files = any(map(names.is_state, written)) or any(file.name in written for file in newest.files)
    if main.name not in survey["deleted"] or has_new_files:
        return None
    return rollback.without(newest, main.writer, set(survey["deleted"]), order)
