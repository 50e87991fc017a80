"""`profile`: shows where each rank's time goes, and which rank the others wait for."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from raybootstrap.actions import running
from raybootstrap.core import codec
from raybootstrap.core.findings import Failure, Finding, RankFinding, bad_usage, error, info, warning
from raybootstrap.core.progress import slow_ranks
from raybootstrap.core.progress.samples import HostSample
from raybootstrap.core.progress.slow_ranks import PARTS, Part, RankKey, Tally
from raybootstrap.model.events import Emit, Note
from raybootstrap.model.jobs import Job
from raybootstrap.model.profiles import Profile, RankProfile
from raybootstrap.onhost.stacks import job_sampler
from raybootstrap.transport.fleet import Fleet

SHORTEST_SECONDS = 1
LOOK_SECONDS = 0.02
# Each rank sends its commonest stacks: so many divided by the hosts, within these bounds.
STACKS, FEWEST_STACKS, MOST_STACKS = 2000, 8, 300


def profile(fleet: Fleet, job: Job, seconds: float, emit: Emit) -> Profile:
    if not SHORTEST_SECONDS <= seconds <= job_sampler.LONGEST_SECONDS:
        raise bad_usage(f"A profile takes from {SHORTEST_SECONDS} to {job_sampler.LONGEST_SECONDS} seconds.", "")
    if job.state != "running":
        message = f"{job.id} is not running: it is {job.state}."
        raise Failure(error("job-not-running", [], message, f"See why with: raybootstrap jobs {job.id}"))
    hosts = job.hosts if job.launcher != "ray" else sorted(running.describe(fleet).alive.intersection(fleet.hosts))
    fleet.connect_early(hosts)
    emit(Note(f"Sampling {job.id} for {seconds:g} s", passing=True))
    most_stacks = min(MOST_STACKS, max(FEWEST_STACKS, STACKS // len(hosts)))
    answers = fleet.call_each(
        hosts,
        job_sampler.profile,
        job=job.id,
        ray_id=job.ray_number,
        seconds=seconds,
        parts=PARTS,
        interval=LOOK_SECONDS,
        most_stacks=most_stacks,
    )
    samples = {host: codec.decode(list[HostSample], answer) for host, answer in answers.values.items()}
    return summarise(job, seconds, samples, answers.findings)


def summarise(
    job: Job, seconds: float, samples: Mapping[str, Sequence[HostSample]], failures: Sequence[Finding] = ()
) -> Profile:
    """Turns the samples into a profile. `samples` has each host's sample of each part of the time."""
    parts: list[Part] = [{} for _ in range(PARTS)]
    for number, part in enumerate(parts):
        slow_ranks.add_samples(part, {host: own[number] for host, own in samples.items()})
    whole, slow = slow_ranks.total(parts), slow_ranks.judge(parts)
    findings = [*failures, *slow, *_throttled_gpus(whole, slow)]
    if not slow and not failures:
        findings.append(_without_a_slow_rank(whole, parts))
    ranks = tuple(_rank_profile(key, tally, slow) for key, tally in whole.items())
    rates = [tally.collectives / tally.seconds for tally in whole.values() if tally.has_recorder]
    rate = round(statistics.median(rates), 3) if rates else None
    return Profile(
        job=job.id, details=job, seconds=seconds, ranks=ranks, collectives_per_second=rate, findings=tuple(findings)
    )


def _is_named(key: RankKey, slow: Sequence[RankFinding]) -> bool:
    return any(key.rank in finding.ranks and key.host in finding.hosts for finding in slow)


def _throttled_gpus(whole: Part, slow: Sequence[RankFinding]) -> Iterator[Finding]:
    """Warns of throttled GPUs. A rank with a slow GPU waits as the others do, so this is the only sign of it."""
    for key, tally in whole.items():
        if tally.throttling and not _is_named(key, slow):
            message = f"{tally.throttling} Rank {key.rank} uses it."
            yield warning("gpu-throttled", [key.host], message, "Have its cooling and power supply checked.")


def _without_a_slow_rank(whole: Part, parts: Sequence[Part]) -> Finding:
    if not whole:
        return info("no-stacks", [], "It has no rank that runs Python and answers.", "`diagnose` shows its processes.")
    if not (groups := slow_ranks.comparable(parts)):
        return info("no-slow-rank", [], "No two of its ranks could be compared for the whole time.")
    compared = sum(map(len, groups))
    return info("no-slow-rank", [], f"None of {compared} ranks takes clearly longer than the others.")


def _rank_profile(key: RankKey, tally: Tally, slow: Sequence[RankFinding]) -> RankProfile:
    line = tally.busiest_line()
    return RankProfile(
        rank=key.rank,
        host=key.host,
        samples=tally.looks,
        waiting=round(tally.waiting_share, 3),
        working=round(min(tally.working_share, 1 - tally.waiting_share), 3),
        busiest_line=f"{line.file}:{line.line} in {line.function}" if line else None,
        throttling=tally.throttling or None,
        is_slow=_is_named(key, slow),
        stacks=dict(tally.stacks),
    )
