"""Random hand-written loops: notes before, between and after the weights, slow files, and a best model now and then.

SEEDS=N tries more.
"""

import math
import os
import random
from dataclasses import replace

import pytest

NAMINGS = ["out/{name}.pt", "out/{name}_{step}.pt", "out/step_{step}/{name}.pt"]
NOTES = ["out/status.json", "out/state.json", "latest"]
ONCE_FAILED = [105, 147, 165, 198, 229, 256]
MOMENTS = ["start", "epoch", "before", "between", "after"]


class Killed(Exception):
    pass


class Loop:
    def __init__(self, job, chance):
        self.job, self.chance = job, chance
        self.note = chance.choice(NOTES)
        self.weights = ["model", "optim", "ema"][: chance.choice([1, 2, 2, 3])]
        usual = chance.choice(NAMINGS)
        self.namings = {name: chance.choice([usual, usual, *NAMINGS]) for name in self.weights}
        # Files are numbered by step, or by an epoch that could be a rank. The optimizer may be on another host.
        self.steps_a_number, self.last_host = chance.choice([1, 100]), chance.choice("aab")
        self.moments = [moment for moment in MOMENTS if chance.random() < 0.45]
        self.best = chance.choice(["", "", "first", "last"])
        self.startup, self.period = chance.choice([2, 20, 200]), chance.choice([25, 40, 90])
        self.write_seconds, self.pause = chance.choice([0, 0, 0.5, 12]), chance.choice([0, 0.3, 2, 6])
        # How often a file of its own says that the job is alive, and whether old saves are deleted.
        self.beats, self.rotates = chance.choice([1, 1, 1, 2, 4, 8]), chance.random() < 0.3
        self.renames = chance.random() < 0.3
        self.is_silent = chance.random() < 0.25
        self.has_barriers = not self.is_silent and chance.random() < 0.4
        # The first save that the job trained on after.
        self.first_followed = math.inf
        self.step, self.promised, self.completed, self.moves_left = 0, 0, {0}, 0

    def __str__(self):
        return str({key: value for key, value in vars(self).items() if key not in ("job", "chance")})

    def run(self):
        self.moves_left = self.chance.randrange(2, 5 * (3 + 2 * len(self.weights)))
        resumed = self.step
        self.job.idle(self.startup, runs=True, step=self.startup / 2)
        self._write_note("start", f"{self.step} saved")
        while True:
            self._write_note("epoch", f"{self.step} saved")
            for beat in range(self.beats):
                if beat:
                    self.job.write("a", "out/alive.json", beat)
                self.job.idle(self.period / self.beats, trains=not self.is_silent, runs=True, step=self.period / 16)
            # A first save in a silent script takes a minute to count, and a slow one as long again as it took.
            is_known = len(self.completed) > 3 or (not self.is_silent and self.period > 60)
            # Until it has trained for as long as it took to start, `model_2.pt` may be a piece of its first save.
            is_known &= (
                not self.is_silent or self.steps_a_number == 1 or self.startup < 4 * self.period or self.step > 1000
            )
            # An attempt's first save may wait for a file that followed earlier ones, and that has a pace of its own.
            if is_known and (self.step != resumed + 100 or self.beats == 1):
                self.promised = self.step
            if self.step != resumed:
                self.first_followed = min(self.first_followed, self.step)
            self._move()
            self._save(self.step + 100)

    def _save(self, step):
        is_best = step == 100 or self.chance.random() < 0.5
        if self.best == "first" and is_best:
            self._write_weights("out/best.pt", step)
        if self._write_note("before", f"{step} saving"):
            self._wait()
        for name in self.weights:
            self._write_weights(self._path(name, step), step, self._host(name))
            if name != self.weights[-1]:
                self._write_note("between", f"{step} saving")
                self._wait()
        self.completed.add(step)
        if "after" in self.moments:
            self._wait()
            self._write_note("after", f"{step} saved")
        self.step = step
        for name in (name for name in self.weights if self.rotates and "{step}" in self.namings[name]):
            (self.job.folder(self._host(name)) / self._path(name, step - 100)).unlink(missing_ok=True)
        if self.best == "last" and is_best:
            self._write_weights("out/best.pt", step)
        self._move()

    def _path(self, name, step):
        return self.namings[name].format(name=name, step=step // self.steps_a_number)

    def _host(self, name):
        return self.last_host if name == "optim" else "a"

    def _write_weights(self, name, step, host="a"):
        draft = f"{name}.tmp" if self.renames else name
        self.job.write(host, draft, "PK\3\4", closes=False)
        self.job.idle(self.write_seconds, runs=True, step=self.write_seconds / 3) if self.write_seconds else None
        self._move()
        self.job.write(host, draft, step)
        os.rename(self.job.folder(host) / draft, self.job.folder(host) / name)

    def _write_note(self, moment, text):
        if moment in self.moments:
            self.job.write("a", self.note, text)
        return moment in self.moments

    def _wait(self):
        """The ranks gather the next file's tensors, or meet at a barrier."""
        if self.pause:
            self.job.idle(self.pause / 2, runs=True, step=self.pause / 4)
            self.job.idle(self.pause / 2, meets=self.has_barriers, runs=True, step=self.pause / 2)
        self._move()

    def _move(self):
        self.moves_left -= 1
        if not self.moves_left:
            raise Killed

    def resume(self, files):
        steps = range(100, self.step + 200, 100)
        [step] = {max(int(files.get(self._path(name, step), 0)) for step in steps) for name in self.weights}
        assert step in self.completed and step >= self.promised
        if step and {"before", "after"}.intersection(self.moments):
            noted, state = files[self.note].split()
            assert int(noted) == step
            # Nothing shows that a note is to come again until a save has had it, or if it comes twice in an instant.
            is_foreseen = "after" in self.moments and self.pause and step > self.first_followed
            assert state == "saved" or not is_foreseen
        self.step = self.promised = step
        self.completed = {done for done in self.completed if done <= step}


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("SEEDS", "40"))), *ONCE_FAILED}))
def test_every_restore_is_the_last_whole_save_with_its_note(make_world, seed):
    job, chance = make_world(), random.Random(seed)
    processes = chance.choice([1, 2, 8])
    job.spec = replace(job.spec, slots=[{**slot, "processes": processes} for slot in job.spec.slots])
    job.has_optimizer |= seed % 2 == 0
    job.start("ab")
    loop = Loop(job, chance)
    for _ in range(2):
        with pytest.raises(Killed):
            loop.run()
        job.idle(loop.chance.choice([0, 0.5, 8]), step=2)
        print(loop, job.log)
        loop.resume(job.restart("ab")[0])
