"""The course of a check: all ranks together; then the search for a culprit, or the comparison of speeds."""

from collections.abc import Callable, Sequence

from raybootstrap.core.findings import Finding, info
from raybootstrap.core.nccl_test import bandwidth, symptoms
from raybootstrap.core.nccl_test.culprits import CulpritSearch
from raybootstrap.core.nccl_test.options import CheckOptions
from raybootstrap.core.nccl_test.pair_speeds import Group, PairSpeeds
from raybootstrap.core.nccl_test.transcript import Transcript
from raybootstrap.core.nccl_test.trial import GpuSlot, Trial, by_host
from raybootstrap.model.plan import Member
from raybootstrap.model.results import Backend, CheckResult, Pair
from raybootstrap.onhost.collective import SMALLEST_BYTES

# How much longer a test that was only given up on gets the second time.
SECOND_CHANCE = 4
# Pairs are timed at the first size that takes this long. Smaller sizes than the least measure latency.
PAIR_SECONDS, LEAST_PAIR_BYTES = 0.05, 1 << 20
TIMINGS_A_PAIR = 3


class CheckRun:
    def __init__(
        self,
        backend: Backend,
        members: Sequence[Member],
        slots: tuple[GpuSlot, ...],
        options: CheckOptions,
        run: Callable[[list[Trial], float], list[Transcript]],
        say: Callable[[str], None],
    ) -> None:
        """`run` tries disjoint groups side by side, with its usual patience times a factor."""
        self._backend, self._members, self._options, self._run, self._say = backend, members, options, run, say
        self._whole = Trial(slots, options.collectives, SMALLEST_BYTES, options.max_bytes)

    def run(self, earlier: list[CheckResult]) -> CheckResult:
        [first] = self._run([self._whole], 1)
        result = self._judge(first) if first.passed else self._after_failure(first)
        return self._with_speeds(result, earlier) if result.passed else result

    def _judge(self, transcript: Transcript) -> CheckResult:
        return symptoms.judge(self._backend, self._members, transcript, self._options.env or {})

    def _after_failure(self, first: Transcript) -> CheckResult:
        self._say("The test failed. Looking for the cause, in smaller groups.")
        result = self._judge(first)
        faults = CulpritSearch(
            self._backend, self._members, self._whole, first, lambda trials: self._run(trials, 1)
        ).findings()
        if faults:
            return _with(result, [*_reassigned(result.findings, first, faults), *faults])
        if first.silent_for and not first.events["wrong"]:
            [second] = self._run([self._whole], SECOND_CHANCE)
            result = self._judge(second)
            if second.passed:
                message = f"The first run stood still for {first.silent_for:.0f} s, and nothing did so again."
                return _with(result, [*result.findings, info("not-reproduced", [], message, "Look for other load.")])
        message = "Each host, the pairs and the whole passed a shorter trial, so the fault comes and goes."
        return _with(result, [*result.findings, info("not-reproduced", [], message, "Run the check again.")])

    def _with_speeds(self, result: CheckResult, earlier: list[CheckResult]) -> CheckResult:
        options, found = self._options, []
        sizes = [one for one in result.results if one.collective == "all_reduce"]
        long_enough = (one for one in sizes if one.seconds >= PAIR_SECONDS and one.bytes >= LEAST_PAIR_BYTES)
        size = max(next(long_enough, sizes[-1]).bytes, min(LEAST_PAIR_BYTES, options.max_bytes))
        if len(self._members) > 1 and (options.pairs or (options.compares_hosts and size >= LEAST_PAIR_BYTES)):
            self._say("Comparing the hosts.")
            peers = PairSpeeds(self._members, lambda groups: self._measure(groups, size))
            found = peers.findings(options.pairs)
            pairs = tuple(Pair(hosts=group, busbw=busbw) for group, busbw in peers.best.items() if len(group) == 2)
            result = result.model_copy(update={"pairs": pairs, "pair_bytes": size, "every_pair": options.pairs})
        seen = bandwidth.assess(result, earlier)
        found += bandwidth.findings(result, seen, [host for one in found for host in one.hosts], options.min_busbw)
        return _with(result, [*result.findings, *found]).model_copy(update={"bandwidth": seen})

    def _measure(self, groups: list[Group], size: int) -> list[float]:
        slots = by_host(self._whole.slots)
        timings = ("all_reduce",) * TIMINGS_A_PAIR
        trials = [Trial(tuple(slot for host in group for slot in slots[host]), timings, size, size) for group in groups]
        transcripts = self._run(trials, SECOND_CHANCE)
        return [max(one.busbw for one in each.results) if each.passed else 0 for each in transcripts]


def _with(result: CheckResult, findings: list[Finding]) -> CheckResult:
    return result.model_copy(update={"findings": tuple(findings)})


def _reassigned(findings: Sequence[Finding], first: Transcript, faults: list[Finding]) -> list[Finding]:
    """The hosts at which a symptom showed may be its victims, so the search has the last word."""
    guilty = tuple(dict.fromkeys(host for fault in faults for host in fault.hosts))
    symptoms = {symptom.code for symptom in symptoms.symptoms(first)}
    return [one.model_copy(update={"hosts": guilty}) if one.code in symptoms else one for one in findings]
