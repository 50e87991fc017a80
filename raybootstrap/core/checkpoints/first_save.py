"""Follows up a job's first save, which has no earlier one to be compared with.

Ranks may train on between two of its files, so what was proven may turn out to be only a part of it.
"""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterable

from raybootstrap.core.checkpoints import names, streams
from raybootstrap.core.checkpoints.end_markers import END_MARKERS
from raybootstrap.core.checkpoints.names import Kind
from raybootstrap.core.checkpoints.samples import Place, Stamp, Write
from raybootstrap.core.checkpoints.snapshots import Standing

# A job that goes on to write weights under ever new names is not still in its first save.
MOST_PARTS = 4
# Nor is one that has trained for this long since.
LONGEST_PAUSE_SECONDS = 600
# What a script may keep of one save as it begins the next.
BACKUP = re.compile(r"(?<![a-z])(bak|bkp?|backup|copy|old|orig|prev|previous)(?![a-z])")


class FirstSave:
    def __init__(
        self, kind_of: Callable[[str], Kind], is_weights: Callable[[Write], bool], standing: Standing, is_over: bool
    ) -> None:
        """`standing` is the restored snapshot's. `is_over`: an earlier attempt has made the first save."""
        self._kind_of, self._is_weights, self._is_over = kind_of, is_weights, is_over
        # Of the latest weights that were proven.
        self.standing = standing
        self._weights: set[Place] = set()
        self._pieces: set[tuple[str, tuple[str, ...]]] = set()
        self._stamps: set[tuple[str, Stamp]] = set()
        self._parts = self._step = 0
        self._written_at = 0.0
        self._looks_whole = False

    def note_proof(self, burst: Collection[Write]) -> None:
        if not (weights := self._weights_among(burst)):
            return
        self._parts += 1
        self._is_over |= self._parts > MOST_PARTS
        if not self._is_over:
            places = [write.place for write in weights]
            self._weights.update(places)
            self._pieces.update((host, names.piece_numbers(name)) for host, name in places)
            self._stamps.update((write.place[0], write.stamp) for write in weights)
            self._step = max(write.step for write in weights)
            self._written_at = max(write.at for write in burst)
            written = {names.base_name(write.place[1]) for write in burst}
            has_marker = any(marker in written for _, marker in END_MARKERS)
            self._looks_whole = has_marker or any(names.is_named_as_whole_save(name) for _, name in places)
        self.standing = "whole" if self._is_over or self._looks_whole else "first"

    def note_next_save(self, unproven: Collection[Write]) -> None:
        """The job has begun to write its files again, so a first save has no more to come."""
        if not self._is_over and (self._weights or self._weights_among(unproven)):
            self.standing = "part" if self._is_continued_by(unproven) else "whole"
            self._is_over = True

    def standing_after(self, unproven: Collection[Write]) -> Standing:
        return "part" if self._is_continued_by(unproven) else self.standing

    def _is_continued_by(self, writes: Collection[Write]) -> bool:
        if self._is_over or not self._weights:
            return False
        soon = (write for write in writes if write.at - self._written_at < LONGEST_PAUSE_SECONDS)
        return any(map(self._may_be_a_part, self._weights_among(soon)))

    def _may_be_a_part(self, write: Write) -> bool:
        host, name = write.place
        pattern = self._pattern_of(name)
        if pattern.lower().count("best") > min(other.lower().count("best") for _, other in self._weights):
            return False
        if self._is_a_backup(write):
            return False
        if any(writer == host and self._pattern_of(other) == pattern for writer, other in self._weights):
            # `ckpt_2.pt` after `ckpt_1.pt` is the next save, and so is `2/shard0.pkl` after `1/shard0.pkl`.
            return bool(names.PIECE_NUMBER.search(pattern)) and (host, names.piece_numbers(name)) not in self._pieces
        if names.COMPANION.search(names.base_name(name)):
            return True
        return not self._looks_whole and any(self._belong_together(name, other) for _, other in self._weights)

    def _is_a_backup(self, write: Write) -> bool:
        """A rename keeps a file's size and time. A copy may not, but comes after further training."""
        host, name = write.place
        if (host, write.stamp) in self._stamps:
            return True
        is_named_so = BACKUP.search(name.lower()) and not any(
            BACKUP.search(other.lower()) for _, other in self._weights
        )
        return bool(is_named_so) and not (self._step and write.step == self._step)

    def _belong_together(self, name: str, saved: str) -> bool:
        """Whether a file may be of one save with `saved`. A result that follows, like `val_logits.npy`, is not."""
        base, folder = names.base_name(name), names.folder_name(saved)
        if self._kind_of(name).steps != self._kind_of(saved).steps and _first_word(name) == _first_word(saved):
            # `model_final.pt` after `model_100.pt` is the next save.
            return False
        if names.SAVE_WORD.search(base.lower()) or base == names.base_name(saved):
            return True
        is_alike = bool(names.WEIGHTS_SUFFIX.search(base)) or base.rpartition(".")[2] == saved.rpartition(".")[2]
        if self._pattern_of(name) == self._pattern_of(saved) or (is_alike and names.folder_name(name) == folder):
            return True
        own_folder = names.step_folder(saved) or (folder if names.is_named_as_save(names.base_name(folder)) else "")
        return bool(own_folder) and name.startswith(f"{own_folder}/")

    def _weights_among(self, writes: Iterable[Write]) -> list[Write]:
        return [write for write in writes if self._is_weights(write) and not streams.item_of(write.place[1])]

    def _pattern_of(self, name: str) -> str:
        return self._kind_of(name).pattern


def _first_word(name: str) -> str:
    return re.split(r"[\W\d_]", names.base_name(name))[0]
