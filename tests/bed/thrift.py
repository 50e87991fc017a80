"""Makes Python start sooner on test machines, where most of the suite's time goes on importing Ray and torch.

Benchmarks do without it.
"""

import sysconfig
from pathlib import Path

MARK = "/run/thrifty"
# Imports make no garbage, and an idle thread that spins takes the core of another test host.
SETTINGS = 'gc.set_threshold(100_000), os.putenv("OMP_WAIT_POLICY", "PASSIVE"), os.putenv("OPENBLAS_NUM_THREADS", "1")'
# Ray's agent looks for events ten times a second, and measures the host for charts that no test reads.
OF_THE_AGENT = {"REPORTER_UPDATE_INTERVAL_MS": "60000", "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5"}
SETTINGS += f', sys.argv[0].endswith("dashboard/agent.py") and os.environ.update({OF_THE_AGENT})'
boot_steps = []


def begin():
    hook = Path(sysconfig.get_path("purelib"), "test-bed.pth")
    line = f"import gc, os, sys; os.path.exists({MARK!r}) and ({SETTINGS})\n"
    if not hook.exists() or hook.read_text() != line:
        hook.write_text(line)
    boot_steps[:] = [["touch", MARK]]
