"""Which files in a protected folder are the job's. The annotations are evaluated, on Python 3.8 too."""

from typing import Any, Dict, Iterable, List, Optional, TypedDict

from raybootstrap.core.checkpoints.samples import Listing, listing_of


class Ownership(TypedDict):
    """`hosts/HOST.json`. A listing maps each name to a Stamp."""

    # Of the attempt that last began here, as in a manifest.
    order: List[int]
    # Snapshots from before the attempt of this order are void, since a user had replaced their files.
    since: List[int]
    job: str
    boot_id: str
    is_shared: bool
    # What was not written by the job, what a restore put there, and all that was there when the attempt had ended.
    before: Dict[str, Any]
    given: Dict[str, Any]
    left: Optional[Dict[str, Any]]
    # Each restored file that is of another host's ranks: that host, and the file's size and time.
    replicas: Dict[str, List[Any]]


def unowned(job: str, listing: Dict[str, Any], boot_id: str = "") -> Ownership:
    """Returns the record of a folder in which no attempt has begun."""
    return Ownership(
        order=[], since=[], job=job, boot_id=boot_id, is_shared=False, before=listing, given={}, left=None, replicas={}
    )


def latest(records: Iterable[Ownership]) -> Ownership:
    """Picks the record of the latest attempt, among those of hosts that share the folder."""
    return max(records, key=lambda record: (record["order"], record["left"] is not None))


def unchanged_replicas(ownership: Ownership, written: Listing) -> Dict[str, str]:
    """A file system may have rounded the time of one that the restore put there. One that was in place has its own."""
    given = listing_of(ownership["given"])
    return {
        name: writer
        for name, (writer, size, mtime_ns) in ownership["replicas"].items()
        if (stamp := written.get(name)) and stamp[:2] == given.get(name, (size, mtime_ns))[:2]
    }
