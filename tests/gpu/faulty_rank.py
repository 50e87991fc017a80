"""The check's own rank, which misbehaves among others once a file named after its host says how."""

import os
import signal
import time
from pathlib import Path

from raybootstrap.onhost import collective
from raybootstrap.onhost.trials import trial_rank

real_test = collective.Tester.test


def test(self, name, size):
    fault = Path(os.environ["FAULTS"], f"{os.environ['NCCL_HOSTID']}.fault")
    if fault.exists() and self.size > 1 and size > collective.SMALLEST_BYTES:
        if fault.read_text() == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    return real_test(self, name, size)


if __name__ == "__main__":
    collective.Tester.test = test
    trial_rank.main()
