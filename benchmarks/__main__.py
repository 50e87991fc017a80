import argparse
import compileall
import statistics

from benchmarks.rows import COLD, LARGE, WARM, start_ours
from tests.bed.machine import CHECKOUT
from tests.bed.site import Site


def compare(name, row, site, repeats):
    """Who goes first alternates, so that drift favours neither."""
    ours, peers = [], []
    for repeat in range(repeats):
        mine, theirs = row.measure(site, ours_first=repeat % 2 == 0)
        ours.append(mine)
        peers.append(theirs)
    ratio = statistics.median(ours) / statistics.median(peers)
    verdict = "met" if ratio <= row.target else "MISSED"
    print(f"{name:12} {spread(ours):28} {spread(peers):28} {ratio:6.3f} {row.target:6} {verdict}", flush=True)
    print(f"  each repeat: {' '.join(f'{mine / theirs:.3f}' for mine, theirs in zip(ours, peers, strict=True))}")


def spread(seconds):
    return f"{statistics.median(seconds):.4g} ({min(seconds):.3g}-{max(seconds):.3g})"


parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(COLD | WARM | LARGE)}")
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--hosts", type=int, default=128, help="for the plan row")
options = parser.parse_args()
if unknown := set(options.rows) - set(COLD | WARM | LARGE):
    parser.error(f"no such row: {', '.join(unknown)}")
cold, warm, large = (
    {name: row for name, row in rows.items() if name in (options.rows or rows)} for rows in (COLD, WARM, LARGE)
)

compileall.compile_dir(CHECKOUT / "raybootstrap", quiet=1)
print(f"{'row':12} {'ours, s: median (range)':28} {'peer, s':28} {'ratio':>6} target")
with Site(4) as site:
    for name, row in cold.items():
        compare(name, row, site, options.repeats)
    if warm:
        start_ours(site)
    for name, row in warm.items():
        compare(name, row, site, options.repeats)
for name, row in large.items():
    with Site(options.hosts) as site:
        compare(name, row, site, options.repeats)
