"""Makes a job's Python record when its torch optimizers step, which is when its weights change.

The record is in memory that the host's helper can read while a save holds the GIL, and after a crash.
`sitecustomize` runs this by its path, so it imports nothing of ours, and little else until torch is imported.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOG_NAME = "raybootstrap-steps"
# A ring of the latest steps, each with its time in nanoseconds and its number.
RECORD, RECORD_BYTES, RECORDS = "qq", 16, 2048
# Linux's CLOCK_REALTIME_COARSE, by which files get their times.
FILE_CLOCK = 5


class StepHook:
    """It stands among Python's finders only to learn when torch is imported, and finds nothing."""

    def __init__(self) -> None:
        self._is_registered = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._is_registered or "torch" not in sys.modules:
            return
        # torch has both from 2.3 on, and imports further modules after it has defined them.
        register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
        is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", None)
        if register and is_compiling:
            self._is_registered = True
            register(_recorder(_Log(), is_compiling))


class _Log:
    def __init__(self) -> None:
        import mmap
        import struct

        self._map, self._write = mmap.mmap, struct.Struct(RECORD).pack_into
        self._memory: Any = None
        self._steps = 0

    def __reduce__(self) -> "Any":
        """Ray pickles a script's own class of optimizer with torch's hooks. The copy gets False for a log."""
        return bool, ()

    def add_step(self) -> None:
        try:
            if self._memory is None:
                descriptor = os.memfd_create(LOG_NAME)
                os.ftruncate(descriptor, RECORDS * RECORD_BYTES)
                self._memory = self._map(descriptor, 0)
            self._steps += 1
            place = self._steps % RECORDS * RECORD_BYTES
            self._write(self._memory, place, time.clock_gettime_ns(FILE_CLOCK), self._steps)
        except (OSError, AttributeError):
            # Training must go on in a Python or a sandbox that has no such memory. The other signs serve.
            pass


def _recorder(log: _Log, is_compiling: "Any") -> "Any":
    def record_step(optimizer: object, arguments: object, options: object) -> None:
        # A compiled step would be compiled again for each count. Its job is followed by the other signs.
        if not is_compiling() and log:
            log.add_step()

    return record_step


if __name__ == "raybootstrap_step_hook":
    sys.meta_path.insert(0, StepHook())
