"""Random layouts, pauses, kill points, lost hosts and full disks. SEEDS=N tries more."""

import itertools
import os
import random
import re
import shutil

import pytest

from raybootstrap.onhost.checkpoints.restoring import CannotResume, HoldersAway

RANKS = 2
ONCE_FAILED = [140]
# Each lists a save's files in order, with the rank that writes each.
LAYOUTS = {
    "one file": [(0, "ckpt.pt")],
    "two files": [(0, "model.pt"), (0, "optimizer.pt"), (0, "step.json")],
    "loose shards": [(0, "runs/shard0.pth.tar"), (1, "runs/shard1.pth.tar")],
    "numbered loose shards": [(0, "out/ckpt_{step}_rank0.pt"), (1, "out/ckpt_{step}_rank1.pt")],
    "over one folder": [(0, "ckpt/__0_0.distcp"), (1, "ckpt/__1_0.distcp"), (0, "ckpt/.metadata")],
    "trainer": [
        (0, "out/checkpoint-{step}/model.bin"),
        (0, "out/checkpoint-{step}/rng_state_0.pth"),
        (1, "out/checkpoint-{step}/rng_state_1.pth"),
        (0, "out/checkpoint-{step}/trainer_state.json"),
    ],
    "with a pointer": [(0, "global_step{step}/rank_0.pt"), (1, "global_step{step}/rank_1.pt"), (0, "latest")],
    "lightning": [(0, "logs/version_0/epoch=0-step={step}.ckpt"), (0, "logs/version_0/last.ckpt")],
}


class Killed(Exception):
    pass


class Script:
    def __init__(self, job, chance):
        self.job, self.chance = job, chance
        self.layout = LAYOUTS[chance.choice(sorted(LAYOUTS))]
        self.period = chance.choice([0.05, 0.4, 2, 8, 8, 20])
        self.renames, self.rotates, self.logs = (chance.random() < 0.4 for _ in range(3))
        self.uses_collectives = chance.random() < 0.8
        self.step, self.completed, self.moves_left = 0, set(), 0
        # The newest save that had ended when `jobs` showed each snapshot as safe.
        self.promised = 0
        self._ended_at = {}

    def run(self):
        self.moves_left = self.chance.randrange(1, 12 * len(self.layout))
        for saves in itertools.count():
            was_copying = self._train()
            # Or a controller that promised nothing would pass.
            if saves > 1 and was_copying and self.period > 2 and self.uses_collectives and not self.job.disk_bytes:
                assert self.promised == self.step, "a healthy job's last save is not safe"
            self._save(self.step + 100)

    def _move(self):
        if safe := self.job.safe:
            self.promised = max([0, *(step for step, at in self._ended_at.items() if at <= safe.saved + 1e-4)])
        self.moves_left -= 1
        if not self.moves_left:
            raise Killed

    def _train(self):
        for _ in range(2):
            if self.logs:
                self.job.write(self.job.ranks[0], "train.log", "a line\n", appends=True)
            copies = self.chance.random() < 0.8
            self.job.idle(
                self.period / 2, trains=self.uses_collectives, runs=True, step=self.period / 10, copies=copies
            )
        self._move()
        return copies

    def _save(self, step):
        job, chance = self.job, self.chance
        for rank, pattern in self.layout:
            host, name = job.ranks[rank], pattern.format(step=step)
            draft = f"{name}.tmp" if self.renames else name
            job.write(host, draft, "PK\3\4" if name.endswith("pt") else "{", closes=False)
            job.idle(chance.choice([0, 0, 0.3]))
            self._move()
            job.write(host, draft, f"[{step}]".ljust(2000))
            written_at = job.now
            if self.renames:
                job.idle(chance.choice([0, 0, 0.3]))
                os.rename(job.folder(host) / draft, job.folder(host) / name)
            if (rank, pattern) == self.layout[-1]:
                self.step, self._ended_at[step] = step, written_at
                self.completed.add(step)
            else:
                # A rank is slow, or all of them gather the next file's tensors.
                pause = chance.choice([0, 0, 0, 0.3, 1.5, 15])
                job.idle(pause, meets=self.uses_collectives and pause < 2 and self.period > 2 and chance.random() < 0.3)
            self._move()
        for rank, pattern in self.layout if self.rotates else ():
            old = job.folder(job.ranks[rank]) / pattern.format(step=step - 100)
            if "{step}" in pattern and rank == 0:
                shutil.rmtree(old.parent, ignore_errors=True) if "{step}/" in pattern else old.unlink(missing_ok=True)

    def load(self, files):
        """Reads the newest save that a host shows, as a script would."""
        numbers = [
            int(found[1]) for name in files if (found := re.search(r"(\d+00)\b|(\d+00)_", name.replace("_", "-")))
        ]
        names = [pattern.format(step=max(numbers, default=0)) for _, pattern in self.layout]
        contents = {files.get(name, "").strip() for name in names}
        assert len(contents) == 1, f"a mixture: { {name: text.strip() for name, text in files.items()} }"
        return int(contents.pop().strip("[]") or 0)

    def resume(self, folders):
        [step] = {self.load(files) for files in folders}
        assert step in {0, *self.completed} and step >= self.promised
        self.step, self._ended_at = step, {done: at for done, at in self._ended_at.items() if done <= step}


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("SEEDS", "60"))), *ONCE_FAILED}))
def test_every_restore_is_one_completed_save_and_no_file_is_lost(make_world, seed):
    chance = random.Random(seed)
    job = make_world(shared=chance.random() < 0.15)
    job.has_optimizer |= seed % 2 == 1
    run_with_failures(job, chance)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "60")) // 3))
def test_the_same_holds_in_a_shared_cwd(make_world, seed):
    chance = random.Random(seed)
    run_with_failures(make_world(shared=chance.random() < 0.5, cwd="/project", shares_cwd=True), chance)


def run_with_failures(job, chance):
    for host in job.all:
        job.write(host, f"mine/{host}.pt", "the user's")
    script = Script(job, chance)
    job.start("ab")
    for _ in range(3):
        full = chance.choice(job.all) if chance.random() < 0.25 else None
        job.disk_bytes = {full: job.used(full) + chance.randrange(1, 20_000)} if full else {}
        with pytest.raises(Killed):
            script.run()
        lost = chance.choice(["", "", *job.ranks])
        job.fail(lost, has_exited=not lost and chance.random() < 0.5)
        job.disk_bytes = {}
        written = {host: job.read(host) for host in job.all}
        spare = next(host for host in job.up if host not in job.ranks)
        ranks = [spare if host == lost else host for host in job.ranks]
        try:
            folders = job.start(ranks)
        except HoldersAway:
            job.reboot(lost)
            folders = start_unless_no_room_was_left(job, ranks, full)
        except CannotResume:
            was_too_fast = job.attempts[-1].has_missed_saves and not script.promised
            is_healthy = script.period > 2 and script.uses_collectives
            assert full or (was_too_fast and not is_healthy), "a healthy job whose disks have room can always resume"
            return
        if folders is None:
            return
        if full or "attempts failed as soon as" in job.restored.setback:
            # Copies that give way are no longer promised, and nor is a save that the script seems to fail on.
            script.promised = 0
        script.resume(folders)
        if lost:
            job.reboot(lost)
        assert_nothing_is_lost(job, written, script)


def start_unless_no_room_was_left(job, ranks, full):
    try:
        return job.start(ranks)
    except CannotResume:
        assert full
        return None


def assert_nothing_is_lost(job, written, script):
    for host in job.all:
        assert job.read(host)[f"mine/{host}.pt"] == "the user's"
    everywhere = {text for host in job.all for text in [*job.read(host).values(), *job.copies(host)]}
    everywhere |= {path.read_text() for path in job.root.rglob("set-aside/**/*") if path.is_file()}
    for files in written.values():
        # What a restore gave a host may be deleted once a later save has superseded it.
        newest = {text for text in files.values() if not text.startswith("[") or int(text.strip("[] ")) >= script.step}
        assert newest <= everywhere
