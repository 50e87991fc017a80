"""Adds to a job's outputs what a save that was cut short has written over or deleted of the one before."""

from collections.abc import Mapping, Sequence
from itertools import chain

from raybootstrap.core.checkpoints.snapshots import SavedFile
from raybootstrap.core.file_entries import Entry, with_ending
from raybootstrap.planning.output_copies import LEGACY_ORDER, KnownCopies, Source, as_entry, identity
from raybootstrap.planning.output_versions import HostFiles, Timeline
from raybootstrap.planning.outputs import Output

SAFE_ENDING = ".safe"


def lost_files(copies: KnownCopies, timeline: Timeline, newest: Mapping[str, Sequence[Entry]]) -> list[SavedFile]:
    """Lists that save's files that are not among `newest`, which has what is fetched of each host."""
    current = filter(timeline.is_up_to_date, copies.manifests[:1])
    resumed = (manifest for manifest in copies.manifests if manifest.saved == timeline.fallback_saved)
    manifest = next(chain(current, resumed), None)
    if not manifest or manifest.order == LEGACY_ORDER:
        return []
    fetched = {identity(entry) for entries in newest.values() for entry in entries}
    return [file for file in manifest.saved_files if not file.target and identity(file) not in fetched]


def as_outputs(
    files: Sequence[SavedFile], copies: KnownCopies, listings: Mapping[str, HostFiles], found: Sequence[Output]
) -> list[Output]:
    """A deleted file gets its own name. One that was written over is named after what its writer has now."""
    taken, outputs = {output.name for output in found}, []
    now_named = {(output.host, output.entry.name): output.name for output in found}
    holders = {identity(entry): host for host, own in listings.items() for entry in own.entries} if files else {}
    for file in files:
        entry, name = as_entry(file), now_named.get((file.writer, file.name), file.name)
        holder = holders.get(identity(entry))
        if not (source := copies.source_of(file) or (Source(holder, None) if holder else None)):
            continue
        if name in taken and with_ending(name, SAFE_ENDING) in taken:
            name = with_ending(name, f".{file.writer}")
        while name in taken:
            name = with_ending(name, SAFE_ENDING)
        taken.add(name)
        outputs.append(Output(name, entry, source.host, source.path, file.sha256))
    return outputs
