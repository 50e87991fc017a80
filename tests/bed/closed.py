"""Runs a command of the checkout on a test machine with no route out: python -m tests.bed.closed CMD..."""

import subprocess
import sys

from tests.bed.machine import CHECKOUT
from tests.bed.site import Site

if __name__ == "__main__":
    with Site() as site:
        status = subprocess.call(site.control.command(sys.argv[1:], cwd=CHECKOUT), timeout=900)
        left = site.control.processes()
    sys.exit(status or (f"These were left running: {left}" if left else 0))
