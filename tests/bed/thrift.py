"""Makes Python start sooner on test machines, where most of the suite's time goes on importing Ray and torch.

Benchmarks do without it.
"""

import sysconfig
from pathlib import Path

MARK = "/run/thrifty"
# Imports make no garbage, and an idle thread that spins takes the core of another test host.
SETTINGS = 'gc.set_threshold(100_000), os.putenv("OMP_WAIT_POLICY", "PASSIVE"), os.putenv("OPENBLAS_NUM_THREADS", "1")'
boot_steps = []


def begin():
    hook = Path(sysconfig.get_path("purelib"), "test-bed.pth")
    line = f"import gc, os; os.path.exists({MARK!r}) and ({SETTINGS})\n"
    if not hook.exists() or hook.read_text() != line:
        hook.write_text(line)
    boot_steps[:] = [["touch", MARK]]
