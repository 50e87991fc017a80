"""A job's snapshots, as one file on two hosts. The choice among them and their place in the job's record are real."""

from raybootstrap.core.checkpoints import resuming
from raybootstrap.core.checkpoints.snapshots import Manifest, SavedFile, order_of
from raybootstrap.core.jobs.records import SafeSnapshot
from raybootstrap.core.jobs.waits import Wait
from raybootstrap.onhost.controller.ports import Resumption, Safety, Unresumable
from tests.simulation.scheduler import clock

SAVE_SECONDS = 2


class Snapshots:
    def __init__(self, world, job):
        self._world, self._job, self._safe, self._is_paused = world, job, None, True
        # Each snapshot, the newest first, with the hosts that hold it.
        self._stored = world.snapshots.setdefault(job, [])

    def begin(self, state, view, on_wait):
        self._attempt, self._view, self._safe = state.attempts[-1], view, state.checkpoint
        if state.checkpoint:
            self._world.invariants.note_safe(self._job, order_of(state.checkpoint.id))
        while (choice := self._choose(state)).waits_for:
            if self._world.is_calm and not any(self._world.hosts[name].is_on for name in choice.waits_for):
                raise Unresumable("it can't resume: its user gives up on the hosts that stay off")
            on_wait(Wait("snapshot", ", ".join(choice.waits_for)))
            clock.wait(1)
        self._world.invariants.note_resumption(self._job, choice.manifest.order if choice.manifest else ())
        self._is_paused, self._next_save = False, clock.now + SAVE_SECONDS
        return Resumption(choice.manifest and choice.manifest.saved, choice.why, relies_on_snapshots=True)

    def lost_save(self):
        return None

    def safety(self):
        holders = list(dict.fromkeys([*self._attempt.hosts, *self._answering()]))[:2]
        if not self._is_paused and clock.now > self._next_save and set(holders) <= set(self._answering()):
            order, self._next_save = (self._attempt.number, len(self._stored)), clock.now + SAVE_SECONDS
            manifest = Manifest(order, clock.now, holders, [SavedFile("ckpt.pt", 1, 0, 0, "", holders[0], str(order))])
            self._stored.insert(0, (manifest, holders))
            self._safe = SafeSnapshot(manifest.id, manifest.saved, 1, holders)
        return Safety(self._safe, [])

    def note_output(self, records):
        pass

    def pause(self):
        self._is_paused = True

    def end(self, ending):
        self.pause()

    def digest(self):
        return ""

    def delete(self):
        self._world.invariants.note_over(self._job, "its checkpoints were deleted")

    def _answering(self):
        return [name for name, host in self._world.hosts.items() if host.is_on and name not in self._view().silent]

    def _choose(self, state):
        answering = self._answering()
        found = [manifest for manifest, holders in self._stored if set(holders) & set(answering)]
        found.sort(key=lambda manifest: manifest.order, reverse=True)
        # A simulated bug fails at once whatever it resumes from, so no snapshot is suspected of it.
        return resuming.choose(found, {manifest.files[0].id for manifest in found}, answering, state.checkpoint, [])
