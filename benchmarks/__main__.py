import argparse
import compileall
import itertools
import statistics

from benchmarks import files, images, planning, snapshots, starting, training
from tests.bed.machine import CHECKOUT

ROWS = starting.ROWS | training.ROWS | files.ROWS | images.ROWS | snapshots.ROWS | planning.ROWS


def compare(name, row, site, repeats):
    """Who goes first alternates, so that drift favours neither."""
    ours, peers = [], []
    for repeat in range(repeats):
        mine, theirs = row.measure(site, ours_first=repeat % 2 == 0)
        ours.append(mine)
        peers.append(theirs)
    ratio = statistics.median(ours) / statistics.median(peers)
    verdict = f"{row.target:6} {'met' if ratio <= row.target else 'MISSED'}" if row.target else ""
    print(f"{name:12} {spread(ours):28} {spread(peers):28} {ratio:6.3f} {verdict}", flush=True)
    print(f"  each repeat: {' '.join(f'{mine / theirs:.3f}' for mine, theirs in zip(ours, peers, strict=True))}")


def spread(seconds):
    return f"{statistics.median(seconds):.4g} ({min(seconds):.3g}-{max(seconds):.3g})"


parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()
if unknown := set(options.rows) - set(ROWS):
    parser.error(f"no such row: {', '.join(unknown)}")

compileall.compile_dir(CHECKOUT / "raybootstrap", quiet=1)
print(f"{'row':12} {'ours, s: median (range)':28} {'peer, s':28} {'ratio':>6} target")
for bed, names in itertools.groupby(
    (name for name in ROWS if name in (options.rows or ROWS)), lambda name: ROWS[name].bed
):
    with bed() as site:
        for name in names:
            compare(name, ROWS[name], site, options.repeats)
