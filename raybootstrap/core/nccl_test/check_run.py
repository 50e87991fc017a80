"""The course of a check: all ranks together; then the search for a culprit, or the comparison of speeds."""

from __future__ import annotations

from typing import Callable, Collection, Iterable, Iterator, Protocol, Sequence

from raybootstrap.core.findings import Finding, error, has_errors, info, merged, overridden
from raybootstrap.core.nccl_test import bandwidth, symptoms, transports
from raybootstrap.core.nccl_test.culprits import CulpritSearch
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.pair_speeds import Group, PairSpeeds
from raybootstrap.core.nccl_test.rail_speeds import busbw_of
from raybootstrap.core.nccl_test.transcript import Transcript
from raybootstrap.core.nccl_test.trial import PROOF_BYTES, SMALLEST_BYTES, Backend, GpuSlot, Trial, TrialHost, by_host
from raybootstrap.core.nccl_test.verdict import PastCheck, Verdict

# How much longer a test that was only given up on gets the second time.
SECOND_CHANCE = 4
# Pairs are timed at the first size that takes this long. Smaller sizes than the least measure latency.
PAIR_SECONDS, LEAST_PAIR_BYTES = 0.05, 1 << 20
TIMINGS_A_PAIR = 3
# The search's answers that name no culprit. They add nothing to a cause that is known.
GUESSES = ("culprit-unknown", "cluster-fault", "no-setting-helps")


class Run(Protocol):
    def __call__(
        self, trials: list[Trial], leniency: float = 1, is_doomed: Callable[[Transcript], object] | None = None
    ) -> list[Transcript]:
        """Tries disjoint groups side by side, with its usual patience times `leniency`, or very little if doomed."""


class CheckRun:
    def __init__(
        self,
        backend: Backend,
        hosts: Sequence[TrialHost],
        slots: Sequence[GpuSlot],
        options: CheckOptions,
        ignored: Collection[str],
        run: Run,
        say: Callable[[str], None],
    ) -> None:
        self._backend, self._options, self._ignored, self._run, self._say = backend, options, ignored, run, say
        self._hosts = {host.name: host for host in hosts}
        self._whole = Trial(tuple(slots), options.collectives, SMALLEST_BYTES, options.max_bytes, {}, PROOF_BYTES)
        self._corrupted: Transcript | None = None

    def run(self, earlier: Sequence[PastCheck] = ()) -> Verdict:
        [first] = self._run([self._whole], is_doomed=self._known_cause)
        verdict = self._judge(first) if first.passed else self._after_failure(first)
        return self._with_speeds(verdict, earlier) if verdict.passed else verdict

    def _known_cause(self, transcript: Transcript) -> list[Finding]:
        return symptoms.known_cause(self._hosts, transcript, self._ignored)

    def _failed(self, transcript: Transcript, findings: Iterable[Finding]) -> Verdict:
        used, results = transcript.nccl_use(), tuple(transcript.results)
        return Verdict(self._backend, merged(findings), len(transcript.slots), used=used, results=results)

    def _judge(self, transcript: Transcript) -> Verdict:
        """Judges a trial that passed: whether it used the right transports, and tested enough."""
        used, tested = transcript.nccl_use(), min(transcript.done.values())
        seen = transports.judge(self._hosts, used, self._options.env or {}) if self._backend == "nccl" else ()
        findings = overridden(seen, self._ignored)
        if tested < PROOF_BYTES:
            message = f"The test ended at {tested:,} bytes, and it takes {PROOF_BYTES:,} to pass."
            findings.append(error("collective-failed", [], message, symptoms.SEE_THE_LOG))
        if has_errors(findings):
            return self._failed(transcript, findings)
        verdict = self._failed(transcript, [*findings, *self._limits(transcript)])
        if self._backend == "gloo":
            # Sizes are rounded up, to divide among the ranks.
            largest = self._options.max_bytes + 4 * len(transcript.slots)
            verdict = verdict._replace(results=tuple(result for result in verdict.results if result.bytes <= largest))
        return verdict._replace(passed=True, tested_bytes=tested)

    def _limits(self, transcript: Transcript) -> Iterator[Finding]:
        if self._backend == "gloo":
            has_gpus = any(host.gpus for host in self._hosts.values())
            remedy = "Run `raybootstrap check-nccl` to test it." if has_gpus else ""
            yield info("nccl-not-tested", [], "The test ran on gloo, on CPUs. NCCL was not tested.", remedy)
        if len(transcript.slots) == 1:
            yield info("single-rank", [], "There is only one rank, so no link was tested.")
        if transcript.limit:
            what, size = transcript.limit
            remedy = "--budget raises it." if "time" in what else ""
            yield info("check-limited", [], f"The sweep stopped at {size:,} bytes: more did not fit {what}.", remedy)

    def _after_failure(self, first: Transcript) -> Verdict:
        if causes := self._known_cause(first):
            return self._failed(first, causes)
        seen, said = list(symptoms.symptoms(first)), symptoms.complaint(first)
        is_link = bool(said and said.sign.meaning.scope == "link")
        if is_link and len(self._hosts) < 3:
            return self._failed(first, seen)
        self._say("The test failed. Looking for the cause, in smaller groups.")
        faults = CulpritSearch(self._backend, self._hosts, self._whole, first, self._run).findings()
        if faults:
            return self._failed(
                first, _report(seen, [fault for fault in faults if not (is_link and fault.code in GUESSES)])
            )
        if first.silent_for and not first.wrong:
            [second] = self._run([self._whole], SECOND_CHANCE)
            if second.passed:
                verdict = self._judge(second)
                message = f"The first run stood still for {first.silent_for:.0f} s, and nothing did so again."
                note = info("not-reproduced", [], message, "Look for other load.")
                return verdict._replace(findings=(*verdict.findings, note))
            seen = list(symptoms.symptoms(second))
        message = "Each host, the pairs and the whole passed a shorter trial, so the fault comes and goes."
        return self._failed(first, [*seen, info("not-reproduced", [], message, "Run the check again.")])

    def _with_speeds(self, verdict: Verdict, earlier: Sequence[PastCheck]) -> Verdict:
        options, found = self._options, []
        sizes = [size for size in verdict.all_reduces if size.bytes <= options.max_bytes] or verdict.all_reduces[:1]
        long_enough = (size for size in sizes if size.seconds >= PAIR_SECONDS and size.bytes >= LEAST_PAIR_BYTES)
        size = max(next(long_enough, sizes[-1]).bytes, min(LEAST_PAIR_BYTES, options.max_bytes))
        if len(self._hosts) > 1 and (options.pairs or (options.compares_hosts and size >= LEAST_PAIR_BYTES)):
            self._say("Comparing the hosts.")
            speeds = PairSpeeds(list(self._hosts.values()), lambda groups: self._measure(groups, size))
            found = speeds.findings(options.pairs)
            if self._corrupted:
                return self._after_failure(self._corrupted)._replace(results=verdict.results)
            pairs: dict[Group, float] = {group: busbw for group, busbw in speeds.best.items() if len(group) == 2}
            verdict = verdict._replace(passed=not has_errors(found), pairs=pairs, pair_bytes=size)
        seen = bandwidth.assess(self._hosts, verdict, earlier)
        slow_hosts = [host for finding in found for host in finding.hosts]
        found += bandwidth.findings(self._hosts, verdict, seen, slow_hosts, options.min_busbw)
        return verdict._replace(findings=(*verdict.findings, *overridden(found, self._ignored)), bandwidth=seen)

    def _measure(self, groups: list[Group], size: int) -> list[float]:
        slots, timings = by_host(self._whole.slots), ("all_reduce",) * TIMINGS_A_PAIR
        trials = [Trial(tuple(slot for host in group for slot in slots[host]), timings, size, size) for group in groups]
        transcripts = self._run(trials, SECOND_CHANCE)
        self._corrupted = self._corrupted or next((transcript for transcript in transcripts if transcript.wrong), None)
        return [busbw_of(transcript) for transcript in transcripts]


def _report(seen: list[Finding], faults: list[Finding]) -> list[Finding]:
    """Orders the findings: the culprits, the symptoms, then the settings that help. No line is quoted twice.

    The hosts at which a symptom showed may be its victims, so the search has the last word on who is blamed.
    """
    culprits = [fault for fault in faults if fault.severity == "error"]
    guilty = [host for culprit in culprits for host in culprit.hosts]
    if culprits:
        seen = [finding.blaming(guilty).model_copy(update={"remedy": ""}) for finding in seen]
    quoted: set[str] = set()
    report = []
    for finding in [*culprits, *seen]:
        first, *quotes = finding.message.split("\n")
        fresh = [line for line in quotes if line not in quoted]
        quoted.update(quotes)
        report.append(finding.model_copy(update={"message": "\n".join([first, *fresh])}))
    return [*report, *(fault for fault in faults if fault not in culprits)]
