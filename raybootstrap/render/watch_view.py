"""Lays out one screen of `status --watch`. The more hosts there are, the less space each gets."""

import math
import os
import time
from collections.abc import Sequence

from rich.text import Text

from raybootstrap.core.host_ranges import fold
from raybootstrap.core.wording import and_more
from raybootstrap.model.jobs import Job
from raybootstrap.model.results import GpuUse, HostStatus, StatusResult
from raybootstrap.render.jobs_view import progress_cell
from raybootstrap.render.words import MARKS, counted, plain

BARS = "▁▂▃▄▅▆▇█"
HOT_CELSIUS = 85
MAX_JOBS, MAX_FINDINGS, MAX_EVENTS = 3, 3, 4
STATES = {"dead": "dead", "stopped": "off", "unreachable": "gone", "unknown": "?"}


def watch_view(status: StatusResult, width: int, height: int) -> list[Text]:
    notes = _notes(status, spare=max(6, height - len(status.hosts) - 2))
    room = max(1, height - len(notes) - 2)
    lines = [_summary(status), *_hosts(status.hosts, width, room), *notes][:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _summary(status: StatusResult) -> Text:
    alive = sum(host.state == "alive" for host in status.hosts)
    gpus = [gpu for host in status.hosts for gpu in host.gpus]
    parts = [f"{alive} of {counted(len(status.hosts), 'host')} up"]
    if cordoned := sum(host.cordoned is not None for host in status.hosts):
        parts.append(f"{cordoned} cordoned")
    if gpus:
        parts.append(f"{counted(len(gpus), 'GPU')}, {_busy(gpus).strip()} busy, {_memory(gpus).strip()} full")
    return Text.assemble(plain(f"{status.cluster}: ", "bold"), ", ".join([*parts, counted(len(status.jobs), "job")]))


def _hosts(hosts: Sequence[HostStatus], width: int, room: int) -> list[Text]:
    """Lays out the hosts in the most detailed form that fits in `room` lines.

    From most to least detailed, each host gets a row, a cell, a name with two bars, or one bar.
    """
    names = _short_names([host.name for host in hosts])
    if len(hosts) <= room:
        longest, most = max(len(host.name) for host in hosts), max(4, *(len(host.gpus) for host in hosts))
        heading = f"{'Host':<{longest}}  {'GPUs':<{most}} Busy  Mem  Hot  Jobs"
        return [Text(heading, "dim"), *(_row(host, longest, most) for host in hosts)]
    layouts = (
        ("Each host: its GPUs' use, memory and heat. x is cordoned.", list(map(_cell, hosts, names))),
        ("Each host: bars for its GPUs' use and memory. x is cordoned, ! down.", list(map(_small_cell, hosts, names))),
    )
    for legend, cells in layouts:
        per_row = max(1, (width + 1) // (max(map(len, cells)) + 1))
        if math.ceil(len(cells) / per_row) <= room:
            return [
                Text(legend, "dim"),
                *(Text(" ").join(cells[start : start + per_row]) for start in range(0, len(cells), per_row)),
            ]
    marks = [_small_cell(host, "")[:1] for host in hosts]
    rows = (Text("").join(marks[start : start + width]) for start in range(0, len(marks), width))
    return [Text("A bar for each host's GPU use. x is cordoned, ! down.", "dim"), *rows]


def _row(host: HostStatus, name_width: int, gpu_width: int) -> Text:
    name = plain(host.name.ljust(name_width + 2), _style(host))
    if host.state != "alive":
        return Text.assemble(name, (host.state, "red"), plain(" and cordoned" * (host.cordoned is not None)))
    bars = "".join(_bar(gpu.utilization) for gpu in host.gpus).ljust(gpu_width)
    figures = Text.assemble(
        (bars, "green"), f" {_busy(host.gpus)} {_memory(host.gpus)}  ", _temperature(host.gpus), "  "
    )
    cordon = plain("cordoned  " * (host.cordoned is not None), "yellow")
    return Text.assemble(name, figures, cordon, plain(" ".join(host.jobs)))


def _cell(host: HostStatus, name: str) -> Text:
    label = plain(f"{name}{'x' if host.cordoned is not None else ' '}", _style(host))
    if host.state != "alive":
        return Text.assemble(label, (f"{STATES[host.state]:>4}".ljust(14), "red"))
    return Text.assemble(label, f"{_busy(host.gpus)} {_memory(host.gpus)} ", _temperature(host.gpus), " ")


def _small_cell(host: HostStatus, name: str) -> Text:
    label = plain(name, _style(host))
    if host.state != "alive":
        return Text.assemble(label, ("!!", "bold red"))
    if host.cordoned is not None:
        return Text.assemble(label, ("xx", "yellow"))
    use = _bar(_mean_use(host.gpus)), "red" if (_hottest(host.gpus) or 0) >= HOT_CELSIUS else "green"
    return Text.assemble(label, use, (_bar(_memory_percent(host.gpus)), "blue"))


def _notes(status: StatusResult, spare: int) -> list[Text]:
    """Lists jobs, findings and events in the `spare` lines that the hosts leave."""
    factor = max(1, spare // (MAX_JOBS + MAX_FINDINGS + MAX_EVENTS))
    jobs = [_job_line(job) for job in status.jobs]
    shown = sorted(
        (finding for finding in status.findings if finding.severity != "info"), key=lambda finding: finding.severity
    )
    findings = [
        plain(
            f"{MARKS[finding.severity][0]} {fold(finding.hosts)}{': ' * bool(finding.hosts)}{finding.message}",
            MARKS[finding.severity][1],
        )
        for finding in shown
    ]
    events = sorted(
        ((event, host.name) for host in status.hosts for event in host.events), key=lambda pair: -pair[0].time
    )
    recent = [
        plain(f"{time.strftime('%b %d %H:%M', time.localtime(event.time))} {name}: {event.message}")
        for event, name in events
    ]
    lines = [*_truncated(jobs, MAX_JOBS * factor, "jobs"), *_truncated(findings, MAX_FINDINGS * factor, "findings")]
    return [line.split("\n")[0] for line in [*lines, *recent[: MAX_EVENTS * factor]]][: max(spare, len(lines) + 2)]


def _job_line(job: Job) -> Text:
    progress = f" ({cell})" if (cell := progress_cell(job)) else ""
    return plain(f"{job.id} {job.state}{progress} {fold(job.hosts)}  {job.message or ' '.join(job.command)}")


def _truncated(lines: list[Text], most: int, what: str) -> list[Text]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], Text(and_more(len(lines) - most + 1, separator="", noun=what), "dim")]


def _short_names(names: list[str]) -> list[str]:
    """Shortens host names by dropping their common prefix and their domain, and pads them to one width."""
    stems = [name if name.replace(".", "").isdigit() else name.partition(".")[0] for name in names]
    common = os.path.commonprefix(stems).rstrip("0123456789")  # noqa: RUF071
    short = [stem.removeprefix(common) for stem in stems]
    return [name.rjust(max(map(len, short))) for name in short]


def _style(host: HostStatus) -> str:
    return "red" if host.state != "alive" else "yellow" if host.cordoned is not None else "bold"


def _bar(percent: float | None) -> str:
    return "·" if percent is None else BARS[min(len(BARS) - 1, int(percent * len(BARS) / 100))]


def _mean_use(gpus: Sequence[GpuUse]) -> float | None:
    known = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    return sum(known) / len(known) if known else None


def _memory_percent(gpus: Sequence[GpuUse]) -> float | None:
    known = [gpu.used_mib / gpu.memory_mib for gpu in gpus if gpu.used_mib is not None and gpu.memory_mib]
    return 100 * sum(known) / len(known) if known else None


def _hottest(gpus: Sequence[GpuUse]) -> int | None:
    return max((gpu.celsius for gpu in gpus if gpu.celsius is not None), default=None)


def _busy(gpus: Sequence[GpuUse]) -> str:
    return _percent(_mean_use(gpus))


def _memory(gpus: Sequence[GpuUse]) -> str:
    return _percent(_memory_percent(gpus))


def _percent(value: float | None) -> str:
    return "   -" if value is None else f"{value:3.0f}%"


def _temperature(gpus: Sequence[GpuUse]) -> Text:
    celsius = _hottest(gpus)
    return Text("  -") if celsius is None else Text(f"{celsius:2}C", "red" if celsius >= HOT_CELSIUS else "")
