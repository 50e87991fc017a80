"""The base class of `Cluster`: it loads the inventory and keeps the connections to its hosts."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from raybootstrap.actions import (
    running,
)
from raybootstrap.actions.fleets import open_fleet
from raybootstrap.core.findings import Failure
from raybootstrap.model import results
from raybootstrap.model.events import Emit, Size
from raybootstrap.model.inventory import Inventory
from raybootstrap.model.results import Result
from raybootstrap.sources import arguments, last_used
from raybootstrap.sources.load import load_inventory
from raybootstrap.transport.credentials import Credentials, Prompt
from raybootstrap.transport.fleet import Fleet

C = TypeVar("C", bound="Connection")
R = TypeVar("R", bound=Result)
PathLike = str | os.PathLike[str]
Hosts = str | Iterable[str]


class ResultFailure(Failure):
    """An operation ran to its end, and found errors."""

    def __init__(self, result: Result) -> None:
        super().__init__(*(finding for finding in result.findings if finding.severity == "error"))
        self.result, self.exit_status = result, result.exit_status


class JobFailed(ResultFailure):
    result: results.JobResult


class Connection:
    def __init__(
        self,
        inventory: PathLike | None = None,
        *,
        group: str | None = None,
        ignore: Iterable[str] = (),
        accept_new_host_keys: bool = False,
        on_event: Emit = lambda event: None,
        prompt: Prompt | None = None,
        raises: bool = True,
    ) -> None:
        path, remembered = (Path(inventory), None) if inventory else last_used.recall()
        self._source, self._ignore = (path, group or remembered), arguments.ignorable_codes(ignore)
        self._emit, self._raises = on_event, raises
        self._credentials = Credentials(accept_new_host_keys, prompt)
        self._fleet: Fleet | None = None
        self._open_blocks, self._knows_head = 0, False

    def __enter__(self: C) -> C:
        self._open_blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._open_blocks -= 1
        if not self._open_blocks:
            self._disconnect()
            self._credentials.close()

    def inventory(self, advise: bool = False) -> Inventory:
        """Loads the inventory. With `advise`, it also checks how AWS instances are set up."""
        return load_inventory(*self._source, advise).ignoring(self._ignore)

    def _checked(self, result: R, failure: type[ResultFailure] = ResultFailure) -> R:
        if result.exit_status and self._raises:
            raise failure(result)
        return result

    @contextlib.contextmanager
    def _connected(
        self, how: Literal["anew", "at head", "as is"], early: Sequence[str] | None = None, advise: bool = True
    ) -> Iterator[Fleet]:
        """Yields a fleet for the inventory's hosts, reusing the open one where it can.

        "anew" reloads the inventory and reconnects. "at head" first finds the current head. "as is" does neither.
        `early` lists hosts to start logging in to in the background; an empty list means all.
        """
        with self:
            if how == "anew":
                self._disconnect()
            if not self._fleet:
                inventory = self.inventory(advise=advise and how == "anew")
                self._emit(Size(len(inventory.hosts)))
                self._fleet, self._knows_head = open_fleet(inventory, self._credentials, self._emit), False
            fleet = self._fleet
            fleet.logins.forget_failures()
            if early is not None:
                fleet.connect_early(early)
            if not self._knows_head and (how == "at head" or fleet.inventory.is_discovered):
                running.find_head(fleet)
                self._knows_head = True
            try:
                yield fleet
            except Failure as failure:
                if how == "at head":
                    failure.findings = running.with_how_to_recover(fleet, failure.findings)
                raise

    def _disconnect(self) -> None:
        if self._fleet:
            self._fleet.close()
        self._fleet = None
