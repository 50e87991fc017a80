"""Seeded chains of jobs, in which hosts come and go, and a user rolls back or replaces checkpoints in between.

SEEDS=N tries more.
"""

import os
import random
import shutil

import pytest

from tests.snapshots.histories import SHARED_CWD, Waits
from tests.snapshots.scripts import CUT

STORAGE = {
    "own folder": {},
    "local cwd": {"cwd": "/project"},
    "local named": {"cwd": "/project", "checkpoints": "out"},
    "shared home": {"shared": True},
    "shared cwd": SHARED_CWD,
    "shared cwd and home": {**SHARED_CWD, "shared": True},
    "shared named": {**SHARED_CWD, "checkpoints": "out"},
}
TRAINER = ("model.bin", "optimizer.pt", "trainer_state.json")
# Each maps a save's number and the count of hosts to its files, and those to the place of the host that writes them.
LAYOUTS = {
    "in place": lambda n, hosts: {"out/model.pt": 0, "out/optimizer.pt": 0},
    "shards in place": lambda n, hosts: {f"out/rank{rank}.pt": rank for rank in range(hosts)},
    "trainer": lambda n, hosts: {f"out/checkpoint-{n}00/{name}": 0 for name in TRAINER},
    "lightning": lambda n, hosts: {f"out/checkpoints/epoch={n}-step={n}00.ckpt": 0},
    "sharded folders": lambda n, hosts: {f"out/step-{n}00/rank{rank}.pt": rank for rank in range(hosts)},
}


class History:
    def __init__(self, cluster, seed):
        self.dice = dice = random.Random(seed)
        storage, layout = dice.choice(list(STORAGE)), dice.choice(list(LAYOUTS))
        self.size, self.keeps = dice.choice([1, 2, 2]), dice.choice([1, 2, 3])
        self.job = cluster("abcd"[: self.size + dice.choice([1, 2])], **STORAGE[storage])
        self.files = lambda number: LAYOUTS[layout](number, self.size)
        self.is_numbered = self.files(1) != self.files(2)
        # In a shared --cwd, a file that the job did not write may be another job's, unless it lies in a save's folder.
        self.sees_new_saves = self.is_numbered and not ("shared cwd" in storage and layout == "lightning")
        self.events = [storage, layout, f"keeps {self.keeps}", "".join(self.job.all)]
        # The numbers of the whole saves that the folders hold, and what each one's files say.
        self.numbers, self.contents, self.versions = [], {}, 0

    def write(self, number, names, by="python", host=None):
        self.versions += 1
        for name in names:
            self.job.write(host or self.job.ranks[self.files(number)[name]], name, self.versions, by=by)

    def delete(self, number, hosts):
        for path in (self.job.folder(host) / name for host in hosts for name in self.files(number)):
            if path.parent.name[-1].isdigit():
                shutil.rmtree(path.parent, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def note_save(self, number):
        self.contents[number] = str(self.versions)
        self.numbers = sorted({*self.numbers, number}) if self.is_numbered else [number]

    def save(self):
        job, number = self.job, max(self.numbers, default=0) + 1
        job.train(400, step=40)
        self.write(number, self.files(number))
        self.note_save(number)
        while len(self.numbers) > self.keeps:
            self.delete(self.numbers.pop(0), job.ranks)
        job.train(6, step=1), job.train(40, step=10)
        self.events.append(f"save {number}")

    def run(self, saves):
        job, dice = self.job, self.dice
        for _ in range(saves):
            self.save()
            spares, down = set(job.up) - set(job.ranks), set(job.all) - set(job.up)
            if dice.random() < 0.12 and spares and len(job.up) > 2:
                job.up.remove(host := dice.choice(sorted(spares)))
                self.events.append(f"{host} goes")
            elif dice.random() < 0.3 and down:
                (job.come_back if self.size == 1 else job.reboot)(host := dice.choice(sorted(down)))
                self.events.append(f"{host} comes")
        job.train(200, step=20)
        if dice.random() < 0.5:
            names = list(self.files(self.numbers[-1] + 1))
            job.write(job.ranks[0], names[0], "cut" if len(names) > 1 else CUT), job.idle(0.3)
            self.events.append("cut")

    def end(self):
        """Returns whether the job is submitted again."""
        job, dice = self.job, self.dice
        how = dice.choice(["loses", "loses", "exits", "is stopped"])
        lost = dice.choice(job.ranks) if how == "loses" and len(job.up) > 1 else ""
        job.fail(lost, has_exited=how == "exits")
        self.events.append(f"{how} {lost}")
        job.now += dice.choice([5, 3600])
        for host in sorted(set(job.all) - set(job.up) - {lost}):
            if dice.random() < 0.5 or len(job.up) < self.size:
                job.reboot(host), self.events.append(f"{host} comes")
        if len(job.up) < self.size:
            job.reboot(lost), self.events.append(f"{lost} comes")
        return how == "is stopped" or dice.random() < 0.35

    def let_the_user_act(self):
        """The user works on the first host of the last attempt alone, and deletes what a cut save has left there."""
        job, newest = self.job, self.numbers[-1]
        host, act = job.ranks[0], self.dice.choice(["rolls back", "replaces", "adds", "frees room"])
        job.now += 3600
        if host not in job.up or any("cut" in text or CUT in text for text in job.read(host).values()):
            return
        if act == "rolls back" and len(self.numbers) > 1:
            self.delete(self.numbers.pop(), [host])
        elif act == "replaces" or (act == "adds" and self.sees_new_saves):
            number = newest + (act == "adds")
            self.write(number, self.files(number), by="user", host=host)
            self.note_save(number)
        elif act == "frees room" and len(self.numbers) > 1:
            self.delete(self.numbers.pop(0), [host])
        else:
            return
        self.events.append(f"the user {act} on {host}")

    def start(self):
        job = self.job
        ranks = self.dice.sample(job.up, self.size)
        self.events.append(f"starts on {''.join(ranks)}")
        try:
            job.start(ranks)
        except Waits as wait:
            self.events.append(str(wait))
            assert len(job.all) - len(job.up) > (0 if self.size == 1 else 1), "; ".join(self.events)
            for host in set(job.all) - set(job.up):
                job.reboot(host)
            job.start(ranks)

    def check(self):
        job, told = self.job, "; ".join([*self.events, *self.job.log])
        assert "falls back" not in job.resumption.setback and "nothing" not in job.resumption.setback, told
        number, content = self.numbers[-1], self.contents[self.numbers[-1]]
        later = set(self.files(number + 1)).union(self.files(number + 2)).difference(self.files(number))
        assert not self.is_numbered or any(f"{number}00" in line for line in job.log if "resumes from" in line), told
        for found in map(job.read, job.ranks):
            assert {name: found.get(name) for name in self.files(number)} == dict.fromkeys(
                self.files(number), content
            ), told
            assert later.isdisjoint(found), told


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "30"))))
def test_every_attempt_begins_with_the_newest_whole_save_on_all_its_hosts(cluster, seed):
    history = History(cluster, seed)
    history.start()
    for attempt in range(5):
        history.run(saves=history.dice.choice([0, 1, 2, 3]) if attempt else 3)
        if history.end():
            history.job.resubmit(), history.events.append("resubmit")
            history.let_the_user_act()
        history.start(), history.check()
