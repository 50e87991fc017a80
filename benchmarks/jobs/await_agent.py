"""A raylet dies with its agent, so a host has not started until that listens."""

import sys
import time
from pathlib import Path

LISTENS_ON_52365 = ":CC8D 0"

for _ in range(1800):
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    if any(LISTENS_ON_52365 in table.read_text() for table in tables if table.exists()):
        sys.exit(0)
    time.sleep(0.1)
sys.exit("the agent never listened")
