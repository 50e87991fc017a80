"""Scripts with a torch optimizer, whose steps tell what names and pauses can't. Each file holds its save's number.

SEEDS=N tries more.
"""

import os
import random

import pytest

from tests.snapshots.test_epochs import world_of

LAYOUTS = [
    ["out/{epoch}/w2.pt", "out/{epoch}/w3.pt"],
    ["out/w2.pt", "out/w3.pt", "out/w4.pt"],
    ["out/w2_{step}.pt", "out/w3_{step}.pt"],
    ["out/{epoch}_16.pt", "out/{epoch}_32.pt"],
    ["out/ema_0.999_{epoch}.pt", "out/ema_0.9999_{epoch}.pt"],
    ["run_7/model_{step}.pt", "run_7/ema_99_{step}.pt", "run_7/ema_999_{step}.pt"],
    ["out/net{epoch}_10.pth", "out/net{epoch}_20.pth", "out/net{epoch}_30.pth"],
    ["out/model.pt", "out/ema_99.pt", "out/ema_999.pt"],
    ["out/G2_{step}.pt", "out/D2_{step}.pt", "out/G3_{step}.pt", "out/D3_{step}.pt"],
    ["out/ckpt_{step}.pt"],
]


class Script:
    def __init__(self, job, layout, training, pause, evaluates=False):
        self.job, self.layout, self.training, self.pause, self.evaluates = job, layout, training, pause, evaluates
        job.has_optimizer = True

    def names(self, number):
        return [name.format(epoch=number, step=500 * number) for name in self.layout]

    def train(self):
        self.job.train(self.training, step=self.training / 16)

    def wait(self, seconds):
        self.job.idle(seconds, runs=True, meets=self.evaluates, step=max(0.25, seconds / 8))

    def save(self, number, pieces=None):
        for place, name in enumerate(self.names(number)[:pieces]):
            self.wait(self.pause * bool(place))
            self.job.write(self.job.ranks[0], name, number)

    def restart(self, hosts="cb", **how):
        """Returns the number of the save that every host then has whole, or 0."""
        found = self.job.restart(hosts, **how)
        number = max((int(text) for files in found for text in files.values()), default=0)
        for files in found if number else ():
            assert [files.get(name) for name in self.names(number)] == [str(number)] * len(self.layout), self.job.log
        return number


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "50"))))
def test_a_restart_gets_the_last_whole_save_however_long_the_pauses_within_it(make_world, seed):
    chance, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    job = world_of(make_world, chance.choice([2, 16]))
    script = Script(job, layout, chance.choice([8, 15, 150]), chance.choice([0.5, 5, 12, 70]), chance.random() < 0.5)
    print(vars(script))
    last = 0
    for hosts, how in (("cb", {"has_exited": True}), ("db", {"lost": "c"})):
        for _ in range(chance.randint(1, 3)):
            script.train()
            script.save(last := last + 1)
        script.train()
        script.save(last + 1, pieces=chance.randrange(len(layout)))
        script.wait(chance.choice([0, 8, 100]))
        assert script.restart(hosts, **how) == last, job.log


def test_a_first_save_that_no_step_has_followed_is_not_called_whole(make_world):
    job = world_of(make_world, 2)
    script = Script(job, LAYOUTS[1], training=15, pause=70, evaluates=True)
    script.train()
    script.save(1, pieces=2)
    script.wait(20)
    job.restart("cb", has_exited=True)
    assert job.restored.manifest.standing == "first"


def test_a_first_save_outlives_a_crash_in_the_evaluation_that_follows(make_world):
    script = Script(world_of(make_world, 2), LAYOUTS[0], training=15, pause=5, evaluates=True)
    script.train()
    script.save(1)
    script.wait(20)
    assert script.restart(has_exited=True) == 1


def test_steps_show_that_a_silent_script_has_gone_on(make_world):
    job = world_of(make_world, 2)
    job.write("a", "model.pt", 1)
    for _ in range(20):
        job.step_the_optimizer()
        job.idle(0.25)
    assert job.safe
