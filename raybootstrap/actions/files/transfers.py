"""The control machine's end of moving files: to one host, and from there to the rest."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from raybootstrap.core.file_entries import in_words
from raybootstrap.core.findings import Finding, error, warning
from raybootstrap.model.events import Emit, Transfer
from raybootstrap.onhost.rpc.hosts import Outcomes, in_background
from raybootstrap.onhost.transfer import operations, sender
from raybootstrap.onhost.transfer.trees import Tree
from raybootstrap.onhost.transfer.wire import Report
from raybootstrap.transport import keys
from raybootstrap.transport.fleet import Fleet

REDRAW_SECONDS, ASK_SECONDS = 0.1, 1
# How many hosts one serves at a time.
FAN_OUT = 3


class Meter:
    """Counts bytes from any thread, and tells of them now and then."""

    def __init__(self, text: str, total: int, emit: Emit) -> None:
        self._text, self._total, self._emit = text, total, emit
        self._done, self._next, self._lock = 0, time.monotonic() + REDRAW_SECONDS, threading.Lock()
        self._shares: dict[str, int] = {}

    def set_share(self, host: str, done: int) -> None:
        """For a total that several hosts add up to. One that starts again falls back."""
        before, self._shares[host] = self._shares.get(host, 0), done
        self(done - before)

    def __call__(self, count: int) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() > self._next:
                self._next = time.monotonic() + REDRAW_SECONDS
                self._emit(Transfer(self._text, min(self._done, self._total), self._total))


def upload(
    fleet: Fleet, host: str, tree: Tree, what: str, emit: Emit, on_unread: Callable[[str], object] = lambda name: None
) -> Report:
    """The host must just have been asked to receive. `on_unread` is told of each file that fails at this end."""
    with fleet.logins.agent(host).wire() as wire:
        return sender.serve(wire, tree, Meter(f"Sending {what} to {host}", tree.size, emit), on_unread=on_unread)


def upload_to(
    fleet: Fleet,
    host: str,
    folder: str,
    tree: Tree,
    what: str,
    emit: Emit,
    mode: int = 0,
    on_unread: Callable[[str], object] = lambda name: None,
) -> Report:
    with fleet.logins.agent(host).reserved():
        fleet.call(host, operations.receive, folder=folder, mode=mode)
        return upload(fleet, host, tree, what, emit, on_unread)


def upload_to_all(
    fleet: Fleet,
    first: str,
    others: Sequence[str],
    addresses: Mapping[str, str],
    folder: str,
    send: Callable[[], Report],
    on_arrival: Callable[[str, Report], object] = lambda host, report: None,
    mode: int = 0,
) -> tuple[Report, Outcomes[Report]]:
    """Runs `send`, an upload to `first`, while the hosts pass on what arrives. Returns its report, and the others'.

    A host that this fails for, whoever is at fault, gets the files afterwards. `on_arrival` is called for
    each host that has what `first` has, with the report of `first`, which says what both lack.
    """
    key = keys.new_key() if others else ""
    offers = fleet.each(
        [first, *others] if others else (),
        lambda host: fleet.call(host, operations.offer_arriving, address=addresses[host], key=key),
    ).values
    relays = list(offers) if first in offers else []

    def pull(place: int) -> Report:
        source = offers[relays[(place - 1) // FAN_OUT]]
        return fleet.call(relays[place], operations.pull_arriving, folder=folder, mode=mode, source=source, key=key)

    pulls = {host: in_background(partial(pull, place)) for place, host in enumerate(relays) if place}
    report = send()
    whole = {host: theirs for host, theirs in Outcomes(pulls).values.items() if theirs["digest"] == report["digest"]}
    for host in whole:
        on_arrival(host, report)
    lacking = [host for host in others if host not in whole]
    rest = spread(fleet, first, lacking, addresses, folder, lambda host: on_arrival(host, report), mode)
    rest.values.update(whole)
    return report, rest


def spread(
    fleet: Fleet,
    first: str,
    others: Sequence[str],
    addresses: Mapping[str, str],
    folder: str,
    on_arrival: Callable[[str], object] = lambda host: None,
    mode: int = 0,
    meter: Meter | None = None,
) -> Outcomes[Report]:
    """What `first` has just received goes to the others. Each that has it serves more, so the time grows slowly."""
    key = keys.new_key() if others else ""

    def pass_on(source: str, host: str) -> Report:
        offer = fleet.call(source, operations.offer_received, address=addresses[source], key=key)
        pull = in_background(lambda: fleet.call(host, operations.pull, folder=folder, mode=mode, source=offer, key=key))
        while meter and not wait([pull], ASK_SECONDS).done:
            meter.set_share(host, fleet.call(host, operations.received_bytes))
        if meter:
            meter.set_share(host, pull.result()["bytes"])
        return pull.result()

    waiting, sources = deque(others), deque([first] * FAN_OUT)
    futures: dict[str, Future[Report]] = {}
    running: dict[Future[Report], tuple[str, str]] = {}
    while waiting or running:
        while waiting and sources:
            source, host = sources.popleft(), waiting.popleft()
            futures[host] = in_background(partial(pass_on, source, host))
            running[futures[host]] = source, host
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            source, host = running.pop(future)
            if not future.exception():
                sources += [source, *[host] * FAN_OUT]
                on_arrival(host)
            elif source == first:
                sources.append(source)
            else:
                # Either end may be at fault, so the host tries another, and this source loses a turn.
                waiting.append(host)
    return Outcomes(futures)


def no_room(hosts: Sequence[str], folder: str, needed: int, free: int, remedy: str) -> Finding:
    sizes = f"it needs {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} MiB are free"
    return error("no-room", hosts, f"No space left for this in {folder}: {sizes}. Nothing was sent.", remedy)


def of_names_left(
    hosts: Sequence[str], skipped: Sequence[tuple[str, str]], failed: Sequence[tuple[str, str]]
) -> list[Finding]:
    left_out = warning("files-left-out", hosts, f"These were left out:{in_words(skipped)}", "")
    remedy = "Fix that, or wait until they are written, and run it again. The rest is not sent twice."
    missed = error("transfer-failed", hosts, f"These did not arrive:{in_words(failed)}", remedy)
    return [left_out] * bool(skipped) + [missed] * bool(failed)
