"""Sorts files that are named for their step by that step, for saves that no pause tells apart.

Async saves may follow each other at once, or overlap, as when one host's disk is slower than the others'.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from operator import and_
from typing import TYPE_CHECKING, Iterable, NamedTuple

from raybootstrap.core.checkpoints import names, pointers
from raybootstrap.core.checkpoints.candidates import USUAL_SECONDS
from raybootstrap.core.checkpoints.contents import final_names, steps_of
from raybootstrap.core.checkpoints.end_markers import missing_end_marker
from raybootstrap.core.checkpoints.kinds import PIECE_SECONDS
from raybootstrap.core.checkpoints.samples import Place, Write

if TYPE_CHECKING:
    from raybootstrap.core.checkpoints.sorting import Sorter

# A save must have each kind of file that so many before it have had. No more unproven ones are remembered.
COMPARED_SAVES, MOST_SAVES = 3, 64
MOST_UNNUMBERED = 1024


class _Key(NamedTuple):
    # Tells apart the runs of a sweep, and saves by epoch from those by step.
    run: str
    step: tuple[float, ...]


@dataclass
class _Save:
    began: float
    # The latest write of each file. A save that is proven keeps only its counts.
    writes: dict[Place, Write] = field(default_factory=dict)
    # By pattern.
    weights: dict[str, set[Place]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    is_proven: bool = False


@dataclass
class _Unnumbered:
    write: Write
    # Whether it came just before the job's first save, and so may open each.
    opens_saves: bool = False
    # With how many saves it has come.
    saves: int = 1


class WholeStep(NamedTuple):
    # Its own, with those of the files that have no step.
    writes: list[Write]
    # Those of other saves that are not whole yet.
    others: list[Write]


class StepTable:
    def __init__(self, files: Sorter) -> None:
        self._files = files
        self._saves: dict[_Key, _Save] = {}
        self._unnumbered: dict[Place, _Unnumbered] = {}
        self._knows_all_weights = True
        self._latest: _Key | None = None
        self._latest_began = 0.0
        # Whether the job has written two saves at once since one last stood apart. A burst may then have parts of both.
        self.has_overlaps = False
        # Whether it has made a save that no pause could prove.
        self.is_needed = False
        restored = (file for file in files.contents if file.role == "save" and names.is_state(file.name, file.size))
        for file in restored:
            if key := self._key_of(file.name):
                self._saves.setdefault(key, _Save(0, is_proven=True)).counts[files.pattern(file.name)] += 1

    def add(self, write: Write) -> None:
        if not (key := self._key_of(write.place[1])):
            self._add_unnumbered(write)
            return
        pattern, is_weights = self._files.pattern(write.place[1]), self._files.weights.include(write)
        # Its number may only now have turned out to be a step.
        self._unnumbered.pop(write.place, None)
        if key not in self._saves:
            # A script may convert or slim a save long after it was proven.
            if any(other.run == key.run and other > key and save.is_proven for other, save in self._saves.items()):
                return
            self._begin(key, write.at)
        save = self._saves[key]
        if save.is_proven:
            return
        if is_weights and not self.has_overlaps:
            self.has_overlaps = any(later.weights and later.began > save.began for later in self._later_than(key))
        save.writes[write.place] = write
        if is_weights:
            self._latest = key
            save.weights.setdefault(pattern, set()).add((write.place[0], names.without_temporary_mark(write.place[1])))
            save.counts[pattern] = max(save.counts[pattern], len(save.weights[pattern]))

    def note_proof(self, writes: Iterable[Write]) -> None:
        for key in set(filter(None, (self._key_of(write.place[1]) for write in writes))).intersection(self._saves):
            lower = sorted((other for other in self._saves if other.run == key.run and other <= key), reverse=True)
            for other in lower[:COMPARED_SAVES]:
                self._saves[other] = _Save(self._saves[other].began, counts=self._counts(other), is_proven=True)
            for other in lower[COMPARED_SAVES:]:
                del self._saves[other]

    @property
    def is_ahead_in_part(self) -> bool:
        """Whether saves overlap, and the one of the highest step is not whole."""
        keys = self._unproven() if self.has_overlaps else []
        return bool(keys) and not self._is_whole(keys[0])

    def newest_whole(self, now: float) -> WholeStep | None:
        """Finds the unproven save of the highest step that has all its files, and after which the job has gone on."""
        keys = self._unproven() if (self.is_needed or self.has_overlaps) and self._knows_all_weights else []
        for key in filter(self._is_whole, keys):
            own = self._current(self._saves[key])
            later = self._later_than(key)
            ended = max(write.at for write in own)
            has_gone_on = any(write.at >= ended for save in later for write in save.writes.values())
            if not has_gone_on and not (self.has_overlaps and now - ended >= USUAL_SECONDS):
                continue
            if not all(self._is_closed(save) for other, save in self._saves.items() if other.run != key.run):
                return None
            unnumbered = [one for one in self._unnumbered.values() if self._files.is_current(one.write)]
            next_began = min((save.began for save in later), default=now)
            if not all(self._goes_with(one, key, next_began) for one in unnumbered):
                return None
            others = (self._saves[other] for other in keys if other > key or not self._is_closed(self._saves[other]))
            notes = (one.write for one in unnumbered if one.write.at >= self._saves[key].began)
            return WholeStep([*own, *notes], [write for save in others for write in self._current(save)])
        return None

    def _begin(self, key: _Key, at: float) -> None:
        for one in self._unnumbered.values() if not self._latest_began else ():
            one.opens_saves = at - one.write.at < PIECE_SECONDS
        if not self._unproven():
            self.has_overlaps = False
        self._saves[key], self._latest_began = _Save(at), at
        if len(self._saves) > MOST_SAVES:
            del self._saves[next(iter(self._saves))]

    def _add_unnumbered(self, write: Write) -> None:
        place = (write.place[0], names.without_temporary_mark(write.place[1]))
        if one := self._unnumbered.get(place):
            one.saves += one.write.at < self._latest_began
            one.write = write
        elif len(self._unnumbered) < MOST_UNNUMBERED:
            self._unnumbered[place] = _Unnumbered(write)
        else:
            self._knows_all_weights &= not self._files.weights.include(write)

    def _goes_with(self, one: _Unnumbered, key: _Key, next_began: float) -> bool:
        """Whether a file with no step in its name may be restored with this save, which another follows."""
        (host, name), began = one.write.place, self._saves[key].began
        if not self._is_finished(one.write):
            return False
        text = self._files.samples[host].pointers.get(name, "")
        if named := pointers.named_files(self._files.contents, name, text, self._files.kind_of):
            keys = filter(None, (self._key_of(file.name) for file in named))
            return not any(other.run == key.run and other > key for other in keys)
        if names.is_best(name):
            return True
        # A file may come with each save, until several have done without it.
        is_a_one_off = one.saves == 1 and not names.is_checkpoint(name)
        if is_a_one_off or self._count_saves_since(one.write.at) > COMPARED_SAVES:
            return one.write.at <= next_began
        return not one.opens_saves and not self.has_overlaps and began <= one.write.at <= next_began

    def _count_saves_since(self, time: float) -> int:
        return sum(save.began > time for save in self._saves.values())

    def _unproven(self) -> list[_Key]:
        """Lists those of the run that has written weights last, the highest first."""
        run = self._latest.run if self._latest else None
        keys = (key for key, save in self._saves.items() if key.run == run and save.counts and not save.is_proven)
        return sorted(keys, reverse=True)

    def _alike(self, key: _Key) -> list[_Key]:
        patterns = self._saves[key].counts.keys()
        same_run = (other for other in self._saves if other.run == key.run and other != key)
        return sorted(other for other in same_run if not patterns.isdisjoint(self._saves[other].counts))

    def _later_than(self, key: _Key) -> list[_Save]:
        return [self._saves[other] for other in self._alike(key) if other > key]

    def _is_whole(self, key: _Key) -> bool:
        save, earlier = self._saves[key], [other for other in self._alike(key) if other < key][-COMPARED_SAVES:]
        if not earlier or not self._is_closed(save):
            return False
        current = self._current(save)
        renamed = final_names([write.place for write in current])
        written = [renamed.get(write.place, write.place[1]) for write in current]
        counts = Counter(map(self._files.pattern, written))
        before = [self._counts(other) for other in earlier]
        # What only some saves have, like a best model, is not awaited.
        usual = {pattern: max(one[pattern] for one in before) for pattern in functools.reduce(and_, before)}
        if Counter(usual) - counts or save.counts - counts:
            return False
        return not any(map(names.is_temporary, written)) and not missing_end_marker(written)

    def _counts(self, key: _Key) -> Counter[str]:
        """Counts all its weights, and the notes that have stayed."""
        save = self._saves[key]
        return save.counts | Counter(self._files.pattern(write.place[1]) for write in self._current(save))

    def _is_closed(self, save: _Save) -> bool:
        return all(map(self._is_finished, self._current(save)))

    def _is_finished(self, write: Write) -> bool:
        host, name = write.place
        return not self._files.side.is_open(write.place) and name not in self._files.samples[host].torn

    def _current(self, save: _Save) -> list[Write]:
        return list(filter(self._files.is_current, save.writes.values()))

    def _key_of(self, name: str) -> _Key | None:
        kind = self._files.kind_of(name)
        if not kind.is_labelled:
            return None
        if kind.pattern in self._files.kinds.labelled:
            return _Key("", tuple(steps_of(kind)))
        # A save may have very many files, whose folder alone says its step.
        return _key_in(f"{names.folder_name(name)}/") or _key_in(name)


@functools.lru_cache(MOST_SAVES)
def _key_in(name: str) -> _Key | None:
    run, step = names.run_and_step(names.without_temporary_mark(name))
    return _Key(run, step) if step else None
