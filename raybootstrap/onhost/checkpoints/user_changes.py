"""In a restore: what a user's changes to the job's files mean for its snapshots."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Mapping, Sequence

from raybootstrap.core.checkpoints import resuming, rollback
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
    deleted = set(survey["deleted"])
    if main.name not in deleted or any(file.name in touched and file.name not in deleted for file in newest.files):
        return None
    return rollback.without(newest, deleted, order)
