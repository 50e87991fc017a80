"""What is wrong, where, and what to do about it."""

from collections.abc import Iterable
from typing import Literal

from raybootstrap.core.host_ranges import fold
from raybootstrap.model.base import Frozen

SEVERITIES = ("info", "warning", "error")


class Finding(Frozen):
    severity: Literal["error", "warning", "info"]
    code: str
    # The hosts to blame, not the ones that suffer.
    hosts: tuple[str, ...]
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{f'{fold(self.hosts)}: ' if self.hosts else ''}{self.message} {self.remedy} [{self.code}]"


def error(code: str, hosts: Iterable[str], message: str, remedy: str) -> Finding:
    return Finding(severity="error", code=code, hosts=tuple(hosts), message=message, remedy=remedy)


def warning(code: str, hosts: Iterable[str], message: str, remedy: str) -> Finding:
    return Finding(severity="warning", code=code, hosts=tuple(hosts), message=message, remedy=remedy)


def info(code: str, hosts: Iterable[str], message: str, remedy: str = "") -> Finding:
    return Finding(severity="info", code=code, hosts=tuple(hosts), message=message, remedy=remedy)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Findings that differ only in their hosts become one."""
    hosts: dict[Finding, list[str]] = {}
    for finding in findings:
        hosts.setdefault(finding.model_copy(update={"hosts": ()}), []).extend(finding.hosts)
    return tuple(key.model_copy(update={"hosts": tuple(dict.fromkeys(names))}) for key, names in hosts.items())


class Failure(Exception):
    """A command can't go on, for these reasons."""

    exit_status = 1

    def __init__(self, *findings: Finding) -> None:
        self.findings = merged(findings)
        super().__init__("\n".join(map(str, self.findings)))


class UsageFailure(Failure):
    """The user's command or inventory is at fault."""

    exit_status = 2


def bad_usage(message: str, remedy: str) -> UsageFailure:
    return UsageFailure(error("bad-usage", [], message, remedy))
