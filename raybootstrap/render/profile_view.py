"""Formats a profile: a table for the terminal, and one HTML page with flame graphs and no scripts."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import RenderableType

from raybootstrap.core.diagnosis.odd_rank import spans
from raybootstrap.core.progress.samples import WAITING_FRAME
from raybootstrap.model.profiles import Profile, RankProfile
from raybootstrap.render import words

MOST_ROWS, MOST_ROWS_ON_A_PAGE = 16, 64
# A box that is narrower than this share of the graph could not be seen.
NARROWEST = 0.004


@dataclass
class Box:
    """One frame of a flame graph, with the frames that it called."""

    name: str
    samples: float = 0
    callees: dict[str, "Box"] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        if self.name == WAITING_FRAME:
            return "waiting"
        return "library" if self.name.endswith(")") else "own"

    def shown(self, total: float) -> list["Box"]:
        """In the order of their names, so that a frame has the same place in both graphs."""
        return [box for _, box in sorted(self.callees.items()) if box.samples >= NARROWEST * total]


def profile_view(profile: Profile) -> Iterator[RenderableType]:
    rows = _slowest(profile.ranks, MOST_ROWS)
    if rows:
        headers = ("Rank", "Host", "Waits", "Works", "Works most at")
        cells = [
            (rank.rank, rank.host, f"{rank.waiting:.0%}", f"{rank.working:.0%}", rank.busiest_line) for rank in rows
        ]
        yield words.table(headers, cells, right=("Rank", "Waits", "Works"))
    if len(rows) < len(profile.ranks):
        yield f"These wait the least of {len(profile.ranks)} ranks. --json has them all."
    if profile.collectives_per_second is not None:
        yield f"Each rank ran {words.rate(profile.collectives_per_second)} collectives a second."
    if profile.file:
        yield words.success(f"Wrote {profile.file}.")


def html(profile: Profile) -> str:
    # The terminal has no need of jinja2, which is slow to import.
    from raybootstrap.render.report import page

    slow = [rank for rank in profile.ranks if rank.is_slow] or _slowest(profile.ranks, 1)
    rest = [rank for rank in profile.ranks if rank not in slow]
    graphs = [(_title(slow) + ("" if slow[0].is_slow else ", which waits least"), _graph(slow))] if slow else []
    graphs += [(f"The rest: r{_title(rest)[1:]}", _graph(rest))] if rest else []
    rows = _slowest(profile.ranks, MOST_ROWS_ON_A_PAGE)
    return page("profile.html").render(profile=profile, rows=rows, graphs=graphs, now=time.time())


def _slowest(ranks: Sequence[RankProfile], most: int) -> list[RankProfile]:
    """Picks the slow ranks and then those that wait least, and returns them in rank order."""
    chosen = sorted(ranks, key=lambda rank: (not rank.is_slow, rank.waiting))[:most]
    return sorted(chosen, key=lambda rank: rank.rank)


def _title(ranks: Sequence[RankProfile]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0].rank} on {ranks[0].host}"
    return f"Ranks {spans([rank.rank for rank in ranks])}"


def _graph(ranks: Sequence[RankProfile]) -> Box:
    root = Box("all", sum(rank.samples for rank in ranks))
    stacks: Counter[str] = Counter()
    for rank in ranks:
        stacks.update(rank.stacks)
    for stack, samples in stacks.items():
        box = root
        for name in stack.splitlines():
            box = box.callees.setdefault(name, Box(name))
            box.samples += samples
    return root
