"""The one rule that keeps two heads from running one job.

A head that has lost most of the cluster's hosts runs no job that recovers. A new head is made only from most of the
hosts, once they have lost the old one for longer than that takes.
"""

from __future__ import annotations


def is_majority(count: int, hosts: int) -> bool:
    return 2 * count > hosts
