"""Where earlier releases had these."""

from raybootstrap.core.findings import Failure, Finding, UsageFailure

__all__ = ["Failure", "Finding", "UsageFailure"]
