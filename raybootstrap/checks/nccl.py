"""What NCCL itself says, and its settings across hosts."""

from collections.abc import Iterator, Mapping

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.core.nccl import nccl_log

# Ranks that disagree on one of these hang, or fail with `message truncated`.
MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NET", "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS")


def versions_agree(cluster: ClusterFacts) -> Iterator[Finding]:
    versions = {name: version for name, version in cluster.nccl_versions.items() if name in cluster.gpus}
    if odd := odd_ones(versions):
        message = f"NCCL's version differs, which fails with what looks like a network error:{table(versions)}"
        yield error("nccl-version-mismatch", odd, message, f"Install NCCL {next(iter(grouped(versions)))} there.")


def settings_agree(cluster: ClusterFacts) -> Iterator[Finding]:
    for variable in MUST_AGREE:
        values = {name: cluster.settings[name].get(variable, "unset") for name in cluster.gpus}
        if odd := odd_ones(values):
            remedy = "Give it one value in the inventory's `env`. `plan` shows where each comes from."
            yield warning("nccl-settings-differ", odd, f"{variable} differs, so ranks may hang:{table(values)}", remedy)


def picks_the_planned_nic(cluster: ClusterFacts, planned: Mapping[str, str]) -> Iterator[Finding]:
    for name, answer in cluster.survey.nccl.items():
        picked = nccl_log.read(answer.stderr.splitlines()).interfaces
        if picked[:1] == (planned[name],):
            continue
        if picked or "no socket interface found" in answer.stderr:
            message = f"Under the planned environment, NCCL picks {(*picked, 'nothing')[0]}, not {planned[name]}."
            remedy = "Remove NCCL_SOCKET_IFNAME, NCCL_SOCKET_FAMILY and NCCL_COMM_ID from wherever `plan` shows them."
            yield error("nccl-wrong-interface", [name], message, remedy)
        elif name in cluster.gpus:
            said = (
                "it hung" if answer.status is None else answer.stderr.rpartition("\n")[2] or f"status {answer.status}"
            )
            message = f"NCCL did not say which interface it picks: {said}."
            yield warning("nccl-log-unread", [name], message, "`raybootstrap check-nccl` will show it.")
