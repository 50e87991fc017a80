"""Where earlier releases had this."""

from raybootstrap.core.nccl_test.options import CheckOptions

__all__ = ["CheckOptions"]
