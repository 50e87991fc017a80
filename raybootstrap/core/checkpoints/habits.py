"""Which files a job writes together, and so what a save still lacks."""

from __future__ import annotations

import enum
from collections import Counter
from functools import reduce
from operator import and_, or_
from typing import Callable, Collection, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import end_markers, names
from raybootstrap.core.checkpoints.kinds import as_pieces
from raybootstrap.core.checkpoints.snapshots import Shape, renamed, without

REMEMBERED_SHAPES, LONE_SAVES = 8, 10
# Once there are more unproven saves than this, the first no longer counts.
FIRST_UNPROVEN = 2
# Notes are a save by themselves, in a job with weights, once they have been written alone so often in a row.
NOTES_ALONE = 4
CLOSING = "the closing "


class Doubt(enum.IntEnum):
    NONE = 0
    # A file that may well be optional has not come. Training on for a while settles it.
    SLIGHT = 1
    # Weights that usually come have not, though a save may do without them. Ranks that merely run may be hung.
    UNTIL_TRAINING = 2
    # Such weights may as well follow an evaluation, which only a step of the optimizer shows to be over.
    UNTIL_A_STEP = 3
    # A file that has always come has not, or still has the last save's content. Only the next save settles it.
    GRAVE = 4
    # Nothing can: the save is not whole.
    CUT = 5


class Verdict(NamedTuple):
    doubt: Doubt = Doubt.NONE
    why: str = ""
    # Its only doubt is over files that may come with some saves only.
    may_be_chance: bool = False


class Habits:
    def __init__(self, shapes: Sequence[Shape], weights: Collection[str], may_end_early: bool) -> None:
        """`weights` keeps the patterns of the job's weights. `may_end_early`: the last shape may lack later bursts."""
        self._weights, self._notes_alone = weights, 0
        self._tentative = shapes[-1] if shapes and may_end_early else None
        # Of saves that were proven whole.
        self._shapes = list(shapes)
        # Of saves that followed each other too fast to be proven. Only the latest count, since the first two may have
        # been taken for one.
        self._set_unproven([])

    @property
    def shapes(self) -> list[Shape]:
        return list(self._shapes)

    @property
    def patterns(self) -> set[str]:
        return set().union(*map(_patterns, self._shapes))

    def knows(self, pattern: str) -> bool:
        return pattern in self._unproven or self.has_proven(pattern)

    def has_proven(self, pattern: str) -> bool:
        return any(pattern in burst for shape in self._shapes for burst in shape)

    def usual_count(self, pattern: str) -> int:
        """Returns how many such files each save had, at the least, that had any."""
        counts = (sum(burst.get(pattern, 0) for burst in shape) for shape in self._shapes)
        return min(filter(None, counts), default=0)

    def opens(self, pattern: str) -> bool:
        """Whether other weights have followed it in each save that had it. A shape keeps the order of its files."""
        alike = as_pieces(pattern)
        orders = [
            [as_pieces(key) for burst in shape for key in burst if key in self._weights] for shape in self._shapes
        ]
        orders = [order for order in orders if alike in order]
        return bool(orders) and all(order[0] == alike and len(order) > 1 for order in orders)

    def precedes_weights(self, note: str) -> bool:
        """Whether it has come before all weights, and never after them, in each save that had both."""
        firsts = [
            next(key for burst in shape for key in burst if key == note or key in self._weights)
            for shape in self._shapes
            if note in _patterns(shape) and not _patterns(shape).isdisjoint(self._weights)
        ]
        return set(firsts) == {note} and not self.has_proven(as_closing(note))

    def has_come_with_weights(self, pattern: str) -> bool:
        return any(pattern in _patterns(shape) and not self._is_of_notes(shape) for shape in self._shapes)

    def including(self, shape: Shape) -> list[Shape]:
        # Or a note that comes at the start of each epoch would teach that a save needs no weights after that note.
        if self._is_of_notes(shape) and self._notes_alone < NOTES_ALONE:
            return self.shapes
        # A shape is kept twice, since a file that has come twice is no longer taken for a one-off.
        earlier = self._shapes if self._shapes.count(shape) < 2 else _without_first(self._shapes, shape)
        if not self._is_of_notes(shape):
            earlier = [other for other in earlier if not self._is_of_notes(other)]
        if (first := self._tentative) and len(shape) > 1 and _patterns(first) < _patterns(shape):
            earlier = [other for other in earlier if other is not first]
        return [*earlier, shape][-REMEMBERED_SHAPES:]

    def learn(self, shape: Shape) -> None:
        self._notes_alone = self._notes_alone + 1 if self._is_of_notes(shape) else 0
        self._shapes, self._tentative = self.including(shape), None

    def forget_notes_alone(self) -> None:
        """Forgets the saves that could not be proven, as the job writes its first weights."""
        self._set_unproven([])

    def _is_of_notes(self, shape: Shape) -> bool:
        return any(map(names.is_named_as_save, self._weights)) and _patterns(shape).isdisjoint(self._weights)

    def note_unproven(self, written: Counter[str]) -> None:
        self._set_unproven([*self._unproven_saves, _counts_without(written, lambda key: key.startswith(CLOSING))])

    def _set_unproven(self, saves: list[Counter[str]]) -> None:
        self._unproven_saves = saves[-LONE_SAVES:]
        counted = saves[1:] if FIRST_UNPROVEN < len(saves) < LONE_SAVES else self._unproven_saves
        self._unproven: Counter[str] = reduce(or_, counted, Counter())

    def is_all_of_every_save(self, pattern: str) -> bool:
        """Whether many saves in a row have each been one file of this pattern."""
        is_alone = self._unproven == {pattern: 1} and all(
            burst == {pattern: 1} for shape in self._shapes for burst in _from_first(shape, pattern)
        )
        return is_alone and len(self._unproven_saves) == LONE_SAVES

    def forget(self, is_forgotten: Callable[[str], bool]) -> None:
        """Drops patterns that have turned out to be no part of a save."""
        self._shapes = [rest for shape in self._shapes if (rest := without(shape, is_forgotten))]
        self._set_unproven([_counts_without(save, is_forgotten) for save in self._unproven_saves])

    def rename(self, old: str, new: str) -> None:
        self._shapes = [renamed(shape, old, new) for shape in self._shapes]

    def judge(self, written: Mapping[str, int]) -> Verdict:
        """Says what is missing from a save that has written so many files of each pattern."""
        shapes = self._typical_shapes()
        # What only the first save did without may as well be a best model or a milestone.
        lacked_once = self.patterns - _patterns(self._shapes[0]) if len(shapes) < len(self._shapes) else ()
        verdict = self._compare(written, shapes, lacked_once)
        if verdict.doubt < Doubt.UNTIL_TRAINING and (lately := self._compare_with_latest(written)).doubt >= Doubt.GRAVE:
            # They may have joined for good, as an EMA does after a warm-up, or have come twice by chance.
            return Verdict(Doubt.UNTIL_TRAINING, lately.why, may_be_chance=not verdict.doubt)
        return verdict

    def _compare_with_latest(self, written: Mapping[str, int]) -> Verdict:
        """Compares only its weights, and only with the two latest saves that had any of them."""
        weights = {pattern: count for pattern, count in written.items() if pattern in self._weights}
        alike = [shape for shape in self._shapes if not _patterns(shape).isdisjoint(weights)]
        if len(alike) <= 2:
            return Verdict()
        latest = [_each_name_once(without(shape, lambda key: key not in self._weights)) for shape in alike[-2:]]
        known = _patterns(latest[0]) | _patterns(latest[1])
        return self._compare({key: count for key, count in weights.items() if key in known}, latest, ())

    def _compare(self, written: Mapping[str, int], shapes: Sequence[Shape], lacked_once: Collection[str]) -> Verdict:
        state = self._weights
        # Patterns that come in the same bursts expect the same, so each such set is worked out once.
        known = filter(self.knows, written)
        places = {(tuple(_first_burst(shape, pattern) for shape in shapes), pattern in state) for pattern in known}
        has_weights, verdict = any(pattern in state for pattern in written), Verdict()
        is_text_state = not has_weights and any(map(names.is_state, written))
        for bursts, is_of_weights in places:
            own_bursts = [shape[at] for shape, at in zip(shapes, bursts) if at is not None]
            seen = [_from(shape, at, state) for shape, at in zip(shapes, bursts) if at is not None]
            for pattern, count in reduce(and_, seen or [self._unproven]).items():
                # Notes may have come together by chance.
                is_expected = is_of_weights or not has_weights or pattern in state
                is_lacking = is_expected and written.get(pattern, 0) < count
                if is_lacking and not _is_optional(pattern, written, state) and not self._is_in_turn(pattern, written):
                    is_for_training = is_text_state and pattern in state and all(pattern in one for one in own_bursts)
                    doubt = (
                        Doubt.UNTIL_TRAINING
                        if is_for_training
                        else _doubt_of(pattern, written, state, len(seen), pattern in lacked_once)
                    )
                    lack = Verdict(doubt, f"it lacks {pattern}, which earlier saves wrote")
                    if doubt == Doubt.GRAVE and pattern not in state and _has_come_with_best(pattern, written, shapes):
                        lack = lack._replace(doubt=Doubt.UNTIL_TRAINING, may_be_chance=True)
                    verdict = max(verdict, lack)
        return verdict if verdict.doubt else Verdict()

    def _is_in_turn(self, pattern: str, written: Collection[str]) -> bool:
        """Whether the save has written another slot in its place, with which it has never come together."""
        if (slotless := names.without_slot(pattern)) == pattern or pattern in written:
            return False
        others = {other for other in written if names.without_slot(other) == slotless}
        together = (_patterns(shape) for shape in self._shapes if pattern in _patterns(shape))
        return bool(others) and self.has_proven(pattern) and all(map(others.isdisjoint, together))

    def _typical_shapes(self) -> list[Shape]:
        """Leaves out the first if all since have had more weights, as after a model that is saved untrained."""
        weights = [_patterns(shape).intersection(self._weights) for shape in self._shapes]
        is_outgrown = len(weights) > 1 and all(weights[0] < later for later in weights[1:])
        return self._shapes[1:] if is_outgrown and weights[0] else self._shapes


def as_closing(pattern: str) -> str:
    """Stands in a shape for a note's write after the weights, where it has another before them."""
    return CLOSING + pattern


def _is_optional(pattern: str, written: Collection[str], state: Collection[str]) -> bool:
    """Whether the pattern is of a best model, which comes with some saves only.

    It is not optional if a part of it has come, or if the whole run is named `best`.
    """
    marks, folder = pattern.lower().count("best"), names.folder_name(pattern)
    if not marks or pattern in written:
        return False
    if "best" not in names.base_name(pattern).lower() and folder in map(names.folder_name, written):
        return False
    weights = [other for other in written if other in state]
    return any(other.lower().count("best") < marks for other in weights or written)


def _has_come_with_best(note: str, written: Collection[str], shapes: Sequence[Shape]) -> bool:
    """Whether it has only ever come together with a best model, which this save does not have."""
    bursts = [burst for shape in shapes for burst in shape if note in burst]
    is_without = note not in written and not any(map(names.is_best, written))
    return is_without and bool(bursts) and all(any(map(names.is_best, burst)) for burst in bursts)


def _doubt_as_an_extra(pattern: str, written: Collection[str], state: Collection[str]) -> Doubt | None:
    """None unless they are weights that may come with some saves only, like `epoch=3.ckpt` beside `last.ckpt`."""
    base, weights = names.base_name(pattern).lower(), [other for other in written if other in state]
    if pattern not in state or not weights or names.COMPANION.search(base) or names.is_named_as_latest(base):
        return None
    is_beside_the_latest = any(map(names.is_named_as_latest, weights))
    is_for_a_tracker = names.TRACKERS_FOLDER.search(pattern) and not all(map(names.TRACKERS_FOLDER.search, weights))
    if is_for_a_tracker or names.OF_AN_EVALUATION.search(base) or (is_beside_the_latest and "*" in as_pieces(base)):
        return Doubt.UNTIL_TRAINING
    return Doubt.UNTIL_A_STEP if is_beside_the_latest else None


def _doubt_of(
    pattern: str, written: Collection[str], state: Collection[str], times_seen: int, was_lacked_once: bool
) -> Doubt:
    """Says how much it matters that a save has too few files of this pattern."""
    if pattern in written:
        return Doubt.CUT if names.is_per_rank(pattern) else Doubt.GRAVE
    if times_seen <= 1 and (pattern not in state or "#" in pattern):
        return Doubt.SLIGHT
    return Doubt.UNTIL_TRAINING if was_lacked_once else _doubt_as_an_extra(pattern, written, state) or Doubt.GRAVE


def _counts_without(counts: Counter[str], is_left_out: Callable[[str], bool]) -> Counter[str]:
    return Counter({pattern: count for pattern, count in counts.items() if not is_left_out(pattern)})


def _each_name_once(shape: Shape) -> Shape:
    """A name that two hosts have written may be one checkpoint that has moved."""
    return [
        {
            key: count if "*" in key else 1
            for key, count in burst.items()
            if "*" in key or _first_burst(shape, key) == at
        }
        for at, burst in enumerate(shape)
    ]


def _patterns(shape: Shape) -> set[str]:
    return {pattern for burst in shape for pattern in burst}


def _from_first(shape: Shape, pattern: str) -> Shape:
    start = _first_burst(shape, pattern)
    return [] if start is None else shape[start:]


def _first_burst(shape: Shape, pattern: str) -> int | None:
    return next((index for index, burst in enumerate(shape) if pattern in burst), None)


def _from(shape: Shape, start: int, state: Collection[str]) -> Counter[str]:
    """Counts the files of one burst, and those that followed it. Results and the like follow at their own pace."""
    counts = Counter(shape[start])
    for burst in shape[start + 1 :]:
        counts.update({pattern: count for pattern, count in burst.items() if pattern in state or not state})
        counts |= Counter({pattern: 1 for pattern in burst if _closes_a_save(pattern, burst)})
    return counts


def _closes_a_save(pattern: str, burst: Collection[str]) -> bool:
    is_twice = pattern.startswith(CLOSING) or as_closing(pattern) in burst
    return is_twice or end_markers.may_close_a_save(pattern)


def _without_first(shapes: list[Shape], shape: Shape) -> list[Shape]:
    at = shapes.index(shape)
    return shapes[:at] + shapes[at + 1 :]
