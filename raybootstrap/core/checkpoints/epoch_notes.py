"""Follows the notes and logs that keep pace with the saves, like a `history.csv` that gains a row in each epoch.

A script may resume from any of them. This says which version of each belongs with a save. It holds no save back:
`note_reads` acts on it only if the resumed script turns out to read such a file.
"""

from __future__ import annotations

import math
import re
from operator import attrgetter
from typing import Iterable, Literal, Mapping, NamedTuple, Sequence

from raybootstrap.core.checkpoints import names
from raybootstrap.core.checkpoints.candidates import Candidate
from raybootstrap.core.checkpoints.evaluations import EXIT_SECONDS, LONGEST_SECONDS, SLOWER_FACTOR, VARYING_BYTES
from raybootstrap.core.checkpoints.samples import TIED_STEPS, Place, Sample, Stamp, Write
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile
from raybootstrap.core.checkpoints.turns import TURN_SECONDS, Turn, Turns, between

# A file with more turns between two saves has a pace of its own.
MOST_TURNS = 3
# Shares of the way from one save to the next. Within the first a turn is that save's, whatever came first in the job.
NEAR, ADJACENT = 0.25, 0.05

Side = Literal["follows", "precedes", "apart"]


class Way(NamedTuple):
    """The training between two saves. Either is 0 if it is not known."""

    steps: int
    seconds: float


class Version(NamedTuple):
    # Of the file as it belongs with a save. None while that is yet to be written.
    stamp: Stamp | None
    follows: bool
    precedes: bool
    usual_way: Way
    # Whether the optimizer has stepped since the save.
    is_followed: bool = False


def may_be_resumed_from(name: str, size: int) -> bool:
    is_table = name.endswith((*names.LIST_SUFFIXES, ".log")) and size < names.LARGE_BYTES
    is_of_a_tool = names.TRACKERS_FOLDER.search(name) or names.is_cached(name) or names.is_temporary(name)
    is_judged_elsewhere = names.is_best(name) or names.is_pointer(name)
    if not (is_table or names.may_be_a_note(name, size)) or is_of_a_tool or is_judged_elsewhere:
        return False
    # A file like `item_7.json` is written only once.
    return not re.search(r"(?<![a-z])(?<!rank[-_])(?<!fold[-_])\d+\.\w+$", name.lower()) or names.is_log(name)


def is_regular_weights(name: str, size: int) -> bool:
    return names.is_checkpoint(name, size) and not names.is_text(name, size) and not names.is_best(name)


def lead_of(files: Iterable[SavedFile]) -> SavedFile | None:
    """Picks the file by which a snapshot's latest save is known."""
    saved = sorted((file for file in files if file.role == "save"), key=lambda file: (-file.save, -file.size))
    return next((file for file in saved if is_regular_weights(file.name, file.size)), None)


def series_of(name: str) -> str:
    return re.sub(r"\d+", "0", names.without_slot(names.without_temporary_mark(name)))


class EpochNotes:
    def __init__(self, restored: Manifest | None) -> None:
        self._known = restored.notes if restored else {}
        self._restored = [file for file in restored.files if file.name in self._known] if restored else []
        self._restored_lead = lead_of(restored.files) if restored else None
        self._may_lack_a_note = bool(restored and restored.may_lack_a_note)
        self._saves, self._notes = Turns(), Turns()
        # When the job last wrote a file that is neither a note nor weights.
        self._result_at = -math.inf
        # Rises whenever an answer may have changed.
        self.changes = 0
        self._started = self._exited_at = self._stop_save_at = math.inf
        self._step = 0
        # When the job last saved a best model, and the notes that have never come without one.
        self._best_at = -math.inf
        self._is_of_the_best: dict[Place, bool] = {}
        # Whether the optimizer's next step would show that the latest save has all its notes.
        self.awaits_a_step = False

    def observe(self, now: float, samples: Mapping[str, Sample], writes: Sequence[Write]) -> None:
        self._started = min(self._started, now)
        for write in sorted(writes, key=attrgetter("at")):
            host, name = write.place
            if is_regular_weights(name, write.stamp.size):
                self._saves.add((host, series_of(name)), write, is_weights=True)
            elif (
                may_be_resumed_from(name, write.stamp.size)
                and not write.stamp.target
                and name not in samples[host].blank
            ):
                self._add_note(write)
            elif names.is_best(name):
                self._best_at = write.at
            elif not names.is_log(name):
                self._result_at = write.at
        self._step = max([self._step, *(sample.step_at(math.inf) for sample in samples.values())])
        self.changes += bool(writes) or self.awaits_a_step

    @property
    def has_trained(self) -> bool:
        """Whether this attempt is known to have made steps or written weights."""
        # A file like `checkpoints/vocab.pkl` may be written at each start.
        series = {series for _, series in self._saves.copy()}
        return bool(self._step or (series_of(self._restored_lead.name) in series if self._restored_lead else series))

    def note_exit(self, now: float, made_at_stop: Candidate | None) -> None:
        """The script has ended by itself."""
        writes = made_at_stop.writes.values() if made_at_stop else ()
        self._exited_at, self._stop_save_at = now, min((write.at for write in writes), default=now)
        self.changes += 1

    def may_keep_pace(self, place: Place) -> bool:
        turns, saves = self._notes.of(place), self._saves.copy().values()
        since = max((history[-2].ended if len(history) > 1 else -math.inf for history in saves), default=math.inf)
        return 0 < len(between(turns, since, math.inf)) <= 2 * MOST_TURNS

    def versions_for(self, lead: SavedFile) -> dict[Place, Version]:
        """Maps each file that keeps pace with the saves to the version that belongs with the save of `lead`."""
        (saves, place), notes = self._find(lead), self._notes.copy()
        if place < 0:
            return self._for_the_restored_save(notes, saves[0].began if saves else math.inf)
        notes = {where: turns for where, turns in notes.items() if not self._is_of_the_best.get(where)}
        goes_on_from_the_restored = self._restored_lead and series_of(self._restored_lead.name) == series_of(lead.name)
        if goes_on_from_the_restored:
            notes = {**{(file.writer, file.name): () for file in self._restored}, **notes}
        elif not place:
            # Weights like `final_model.pt` need not have the notes that the others had.
            notes = {where: turns for where, turns in notes.items() if where[1] not in self._known}
        ours = ((where, turns) for where, turns in notes.items() if not _is_of_another_run(where[1], lead.name))
        found = {where: self._version(where[1], turns, saves, place) for where, turns in ours}
        versions = {where: version for where, version in found.items() if version}
        is_open = bool(versions) or self.is_unfollowed_first(lead)
        self.awaits_a_step = is_open and 0 < self._step <= saves[place].step + TIED_STEPS
        return versions

    def is_unfollowed_first(self, lead: SavedFile) -> bool:
        """Whether no save has had training after it, so that a note that nobody has seen yet may still be to come."""
        saves, place = self._find(lead)
        if place or (self._restored_lead and not self._may_lack_a_note):
            return self._may_lack_a_note and place < 0
        # `final_model.pt` is the first of its name, and may come after a week.
        has_saved_before = any(len(others) > 1 for others in self._saves.copy().values())
        return not has_saved_before and saves[0].ended < self._stop_save_at and not self._has_stepped_since(saves[0])

    def _find(self, lead: SavedFile) -> tuple[Sequence[Turn], int]:
        """Returns this attempt's saves like it, and its place among them or -1."""
        saves = self._saves.of((lead.writer, series_of(lead.name)))
        places = (place for place, save in enumerate(saves) if save.first_ns <= lead.mtime_ns <= save.last.mtime_ns)
        return saves, next(places, -1)

    def _add_note(self, write: Write) -> None:
        earlier = self._notes.of(write.place)
        has_grown = bool(earlier) and write.stamp.size > earlier[-1].last.size + VARYING_BYTES
        may_be = write.at - self._best_at < TURN_SECONDS and not has_grown and not names.is_log(write.place[1])
        if may_be or write.place in self._is_of_the_best:
            self._is_of_the_best[write.place] = may_be and self._is_of_the_best.get(write.place, not earlier)
        self._notes.add(write.place, write, is_weights=False)

    def _for_the_restored_save(self, notes: Mapping[Place, Sequence[Turn]], until: float) -> dict[Place, Version]:
        versions = {}
        for file in self._restored:
            known, place = self._known[file.name], (file.writer, file.name)
            # A log may also get a greeting.
            if sum(turn.began < until for turn in notes.get(place, ())) <= known.precedes + (file.role == "log"):
                stamp = None if known.is_due else Stamp(file.size, file.mtime_ns, file.mode)
                versions[place] = Version(stamp, known.follows, known.precedes, Way(known.steps, known.seconds))
        return versions

    def _version(self, name: str, turns: Sequence[Turn], saves: Sequence[Turn], place: int) -> Version | None:
        """Returns None for a file that does not keep pace with the saves."""
        save, previous = saves[place], saves[place - 1] if place else None
        until = saves[place + 1].began if place + 1 < len(saves) else math.inf
        before = between(turns, previous.ended if previous else -math.inf, save.ended)
        after = between(turns, save.ended, until)
        has_skipped_one = place > 1 and not between(turns, saves[place - 2].ended, saves[place - 1].ended)
        if len(before) > MOST_TURNS or len(after) > MOST_TURNS or has_skipped_one:
            return None
        if previous:
            sides = [self._side(name, turn, turns, saves, place) for turn in before]
            if not sides or "apart" in sides:
                return None
            following, preceding = sides.count("follows"), sides.count("precedes")
        else:
            following, preceding = self._first_habit(name, before, after, save)
        interval = _steps_for(saves, place)
        own = [turn for at, turn in enumerate(after) if _is_of(save, turn, interval, is_expected=at < following)]
        if len(after) - len(own) > preceding or not (following or preceding or own):
            return None
        ways = [self._way_to(saves, at, turns if following else ()) for at in range(max(0, place - 2), place + 1)]
        usual = self._usual_way(name, ways[:-1], place)
        is_out_of_turn = self._is_out_of_turn(save, ways[-1], usual)
        # A save at `stop` says nothing of how long an epoch is, and an attempt may begin in the middle of one.
        way = usual if is_out_of_turn or (not place and any(usual)) else ways[-1]
        is_awaited = len(own) < following and until == math.inf and not is_out_of_turn
        if is_awaited and not self._has_gone_on(save, previous, before):
            return Version(None, True, bool(preceding), way)
        written, is_followed = [*before, *own], self._has_stepped_since(save)
        return Version(written[-1].last, bool(following or own), bool(preceding), way, is_followed) if written else None

    def _has_gone_on(self, save: Turn, previous: Turn | None, before: Sequence[Turn]) -> bool:
        """Whether the job trains on without the note, or has turned to other work. `before` has the note's turns."""
        lag = before[0].began - previous.ended if previous else LONGEST_SECONDS / SLOWER_FACTOR
        # A thread may write it while training goes on.
        comes_late = previous and before[0].step > previous.step + TIED_STEPS
        has_results = self._result_at > save.ended + max(EXIT_SECONDS, SLOWER_FACTOR * lag)
        return has_results or (not comes_late and self._has_stepped_since(save))

    def _has_stepped_since(self, save: Turn) -> bool:
        return 0 < save.step < self._step - TIED_STEPS

    def _is_out_of_turn(self, save: Turn, way: Way, usual: Way) -> bool:
        """Whether the save was made in mid-epoch or in order to stop, so that no evaluation was to follow."""
        if save.ended >= self._stop_save_at:
            return True
        is_before_an_exit = 0 <= self._exited_at - save.ended < EXIT_SECONDS
        if save.step and usual.steps:
            return way.steps < (1 - (ADJACENT if is_before_an_exit else NEAR)) * usual.steps
        return way.seconds < (1 - NEAR) * usual.seconds

    def _usual_way(self, name: str, earlier: Sequence[Way], place: int) -> Way:
        """One epoch may have been slow, and an attempt's first has its start too."""
        if (known := self._known.get(name)) and place < 2:
            return Way(known.steps, known.seconds)
        return min(earlier, default=Way(0, 0))

    def _way_to(self, saves: Sequence[Turn], place: int, turns: Sequence[Turn]) -> Way:
        """Measures the training before a save. It begins at the first of these turns, if one has come in between."""
        start = saves[place - 1].ended if place else self._started
        start = next((turn.ended for turn in between(turns, start, saves[place].began) if place), start)
        return Way(_steps_for(saves, place), saves[place].began - start)

    def _first_habit(self, name: str, before: Sequence[Turn], after: Sequence[Turn], save: Turn) -> tuple[int, int]:
        """Counts the turns that follow and precede a save, where this attempt has made none before it."""
        if known := self._known.get(name):
            return int(known.follows), int(known.precedes and bool(before))
        if save.step:
            return 0, sum(turn.step >= (1 - NEAR) * save.step for turn in before)
        preceding = sum(save.began - turn.ended <= ADJACENT * (save.began - self._started) for turn in before)
        came_second = bool(after) and (not before or self._is_a_heading(before[0], after[0].began - save.ended))
        # Which side it is on shows only at the next save.
        return int(came_second and not preceding), preceding

    def _side(self, name: str, turn: Turn, turns: Sequence[Turn], saves: Sequence[Turn], place: int) -> Side:
        """Judges a turn that came between two saves."""
        previous, save = saves[place - 1], saves[place]
        if save.began - previous.ended < TURN_SECONDS:
            return "apart"
        if previous.step and turn.step and save.step > previous.step:
            return _nearer((turn.step - previous.step) / (save.step - previous.step))
        share = (turn.began - previous.ended) / (save.began - previous.ended)
        if share <= ADJACENT or len(between(turns, previous.ended, save.ended)) > 1:
            return _nearer(share)
        # Only the order in which the two first came tells an evaluation from training.
        if known := self._known.get(name):
            return "follows" if known.follows else "precedes"
        if turns[0].began > saves[0].ended:
            # The first save may have come before any training.
            return "follows" if share < 1 - NEAR else "apart"
        if share < 1 / 2 and self._is_a_heading(turns[0], turn.began - previous.ended):
            return "follows"
        # Its first turn may have been a greeting, after a slow start.
        return "precedes" if share > NEAR else "apart"

    def _is_a_heading(self, first: Turn, lag: float) -> bool:
        """Whether a file's first turn came before any training, which would have taken as long as `lag`."""
        return first.began - self._started < lag / 2


def _is_of_another_run(note: str, weights: str) -> bool:
    """Whether they are like `fold3/history.csv` and `fold4/model.pt`."""
    numbers = {label: number for label, number in names.NUMBER.findall(weights) if not names.RANK_LABEL.search(label)}
    return any(label and numbers.get(label, number) != number for label, number in names.NUMBER.findall(note))


def _steps_for(saves: Sequence[Turn], place: int) -> int:
    return max(0, saves[place].step - (saves[place - 1].step if place else 0))


def _nearer(share: float) -> Side:
    return "follows" if share <= NEAR else "precedes" if share >= 1 - NEAR else "apart"


def _is_of(save: Turn, turn: Turn, interval: int, is_expected: bool) -> bool:
    """Whether a turn that came after the save belongs with it. `interval` is the steps since the save before."""
    if not (save.step and turn.step):
        return is_expected
    return turn.step - save.step <= (NEAR * interval if is_expected else TIED_STEPS)
