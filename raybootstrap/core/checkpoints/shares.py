"""Shares out the hosts' samples among a driver's trials."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Collection, Mapping

from raybootstrap.core.checkpoints import trial_names
from raybootstrap.core.checkpoints.samples import Listing, Sample

NOTHING: Listing = {}
# The fields of a sample that have names of files, besides its listing.
LISTS, TABLES = ("being_written", "growing", "torn", "whole"), ("times_written", "pointers")


class Shares:
    def __init__(self, keys: Collection[str], apart: Collection[str], listings: Mapping[str, Listing]) -> None:
        """`apart` are the keys of the trials whose files the rest of the job does not see."""
        self._keys, self._apart = keys, apart
        # By host: its whole listing, and by key each one's share of that.
        self._whole: dict[str, Listing] = {}
        self._listings: dict[str, dict[str, Listing]] = {}
        self._samples: dict[str, tuple[Sample, dict[str, dict[str, Any]]]] = {}
        self.take({host: Sample(listing) for host, listing in listings.items()})

    def take(self, samples: Mapping[str, Sample]) -> set[str]:
        """Returns the keys of those whose files have changed, or are open."""
        changed: set[str] = set()
        self._samples = {}
        for host, sample in samples.items():
            if sample.listing is not self._whole.get(host):
                changed |= self._take_listing(host, sample.listing)
            fields = {name: self._split(dict.fromkeys(getattr(sample, name))) for name in LISTS}
            fields.update((name, self._split(getattr(sample, name))) for name in TABLES)
            self._samples[host] = sample, fields
            changed.update(fields["being_written"])
        return changed

    def listings_of(self, key: str) -> dict[str, Listing]:
        return {host: shares.get(key, NOTHING) for host, shares in self._listings.items()}

    def samples_of(self, key: str) -> dict[str, Sample]:
        return {
            host: sample._replace(
                listing=self._listings[host].get(key, NOTHING),
                **{name: shares.get(key, {}) for name, shares in fields.items()},
            )
            for host, (sample, fields) in self._samples.items()
        }

    def _take_listing(self, host: str, listing: Listing) -> set[str]:
        old, new = self._listings.get(host, {}), self._split(listing)
        changed = {key for key in {*old, *new} if old.get(key) != new.get(key)}
        # A tracker passes over a listing that is still the same object.
        self._listings[host] = {key: share if key in changed else old[key] for key, share in new.items()}
        self._whole[host] = listing
        return changed

    def _split(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        if not self._keys or not by_name:
            return {"": by_name} if by_name else {}
        shares: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in by_name.items():
            is_folder = getattr(value, "is_folder", False)
            if key := trial_names.owner(f"{name}/" if is_folder else name, self._keys):
                shares[key][trial_names.within(key, name)] = value
            if self._apart and key not in self._apart:
                shares[""][name] = value
        return dict(shares) if self._apart else {**shares, "": by_name}
