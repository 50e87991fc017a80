"""What a check is asked to do."""

from __future__ import annotations

from typing import NamedTuple

from raybootstrap.core.nccl_test.trial import COLLECTIVES, PROOF_BYTES, Backend

# Without a deadline from the user, a trial is given up once it has been silent for this long, and so much a rank.
SILENCE_SECONDS, SECONDS_A_RANK = {"gloo": 8, "nccl": 60}, 0.25
# A size is eight times the last, is run a few times, and may meet other load.
SILENCE_IN_SLOWEST_RUNS = 80


class CheckOptions(NamedTuple):
    backend: Backend | None = None
    hosts: tuple[str, ...] = ()
    env: dict[str, str] | None = None
    max_bytes: int = 1 << 30
    budget: float = 30
    import_timeout: float = 300
    init_timeout: float | None = None
    collective_timeout: float | None = None
    collectives: tuple[str, ...] = COLLECTIVES
    compares_hosts: bool = True
    pairs: bool = False
    min_busbw: float | None = None
    rails: bool = False

    def deadline(self, is_connecting: bool) -> float:
        """The ranks keep this themselves."""
        return (self.init_timeout or 300) if is_connecting else (self.collective_timeout or 120)

    def patience(self, backend: Backend, ranks: int, is_connecting: bool, slowest_run: float) -> float | None:
        """None where the user has set the deadline."""
        if self.init_timeout if is_connecting else self.collective_timeout:
            return None
        return max(SILENCE_SECONDS[backend] + ranks * SECONDS_A_RANK, slowest_run * SILENCE_IN_SLOWEST_RUNS)


def quick(options: CheckOptions) -> CheckOptions:
    """The least that proves a cluster."""
    return options._replace(max_bytes=PROOF_BYTES, budget=5, collectives=("all_reduce",), compares_hosts=False)


QUICK_CHECK = quick(CheckOptions())
