"""Brings one image, and if it has no Ray one overlay, to every host. Only the head needs the registry."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from raybootstrap.actions.files import transfers
from raybootstrap.actions.lifecycle import containers
from raybootstrap.core.findings import Failure, Finding, error
from raybootstrap.core.names import image_folder
from raybootstrap.model import ray_versions
from raybootstrap.model.events import Emit, Note, Progress
from raybootstrap.model.results import PlanResult
from raybootstrap.onhost.containers import images, ray_overlay
from raybootstrap.onhost.containers.images import Found
from raybootstrap.onhost.rpc.hosts import Outcomes
from raybootstrap.onhost.transfer import operations, sharing, trees
from raybootstrap.onhost.transfer.wire import Report
from raybootstrap.planning.containers import ContainerPlanner, image_in_use
from raybootstrap.sources.overlay import Overlay
from raybootstrap.sources.wheelhouse import Platform
from raybootstrap.transport.fleet import Fleet


class ImageSpreader:
    def __init__(self, fleet: Fleet, planned: PlanResult, emit: Emit) -> None:
        assert fleet.inventory.image and planned.plan
        self._fleet, self._bare, self._image, self._emit = fleet, fleet.bare, fleet.inventory.image, emit
        self._head, self._source = planned.plan.head.name, self._image.source
        self._addresses = {host.name: host.address for host in planned.plan.hosts}
        self._planner = ContainerPlanner(fleet.inventory, planned.facts)
        self._in_use = image_in_use(fleet.inventory, planned.facts)
        hosts = dict(self._planner.bare)
        # One whose container stays has the image, and can send it.
        kept = sorted(planned.facts.keys() - hosts.keys(), key=lambda name: name != self._head)[:1]
        hosts |= containers.survey_bare_hosts(fleet, kept).or_raise()
        engines = {name: self._planner.engine_of(host) for name, host in hosts.items()}
        self._engines = {name: containers.as_sent(engine) for name, engine in engines.items() if engine}

    def run(self) -> str:
        """Returns the image's id, once every host that needs it has it."""
        try:
            self._delete_archives()
            holders = self._holders(self._in_use) if self._in_use else {}
            if not holders:
                found = self._obtain_on_the_head()
                holders = {**self._holders(found["id"]), self._head: found}
            sender = self._head if self._head in holders else next(iter(holders))
            if lacking := [name for name in self._planner.bare if name not in holders]:
                self._spread(sender, holders[sender], lacking)
            return holders[sender]["id"]
        finally:
            self._delete_archives()

    def _holders(self, image_id: str) -> dict[str, Found]:
        answers = self._bare.each(self._engines, lambda name: self._find(name, image_id)).or_raise()
        return {name: found for name, found in answers.items() if found and found["id"] == image_id}

    def _find(self, host: str, name: str) -> Found | None:
        return self._bare.call(host, images.find, engine=self._engines[host], source=self._source, name=name)

    def _obtain_on_the_head(self) -> Found:
        head, image = self._head, self._image
        if image.digest:
            return self._upload(Path(image.name))
        if found := self._find(head, image.name):
            return found
        if is_a_file := image.name.startswith("/"):
            size = self._bare.call(head, images.measure_file, path=image.name)
            self._require_room({head: True}, size, is_loaded_in_place=self._planner.kind != "apptainer")
        self._emit(Note(f"{'Loading' if is_a_file else 'Pulling'} {image.name} on {head}."))
        return self._bare.call(head, images.pull, engine=self._engines[head], source=self._source, name=image.name)

    def _upload(self, file: Path) -> Found:
        head, name = self._head, images.SIF if file.suffix == ".sif" else images.ARCHIVE
        if self._planner.kind == "apptainer" and (found := self._find(head, "")):
            return found
        entry = trees.entry_of(name, str(file), os.stat(file))
        assert entry
        self._require_room({head: True}, entry.size)
        # That starts a new session, which must then see the engine as the login does.
        self._bare.speed_up(head, entry.size)
        containers.survey_bare_hosts(self._fleet, [head]).or_raise()
        # A .sif that each host built for itself would have an id of its own.
        workers = [] if self._planner.kind == "apptainer" and name != images.SIF else list(self._planner.bare)
        shortages = self._shortages({host: True for host in workers if host != head}, entry.size)
        with_room = [host for host, found in shortages.values.items() if not found]
        tree = trees.Tree("", [entry], [], [], {name: str(file)})
        # A worker that it does not reach is sent it afterwards, which also says what is wrong there.
        loaded = self._bare.each(self._send_to_all(tree, file.name, with_room), self._load).or_raise()
        _require_one_id(loaded, head, loaded[head])
        return loaded[head]

    def _send_to_all(self, tree: trees.Tree, what: str, workers: list[str]) -> list[str]:
        """Uploads to the head, which passes it on meanwhile. Lists the hosts that then have it."""
        head, folder = self._head, self._folder
        groups, _ = sharing.groups(self._bare, dict.fromkeys([head, *workers], folder))
        others = [group[0] for group in groups if head not in group]
        send = partial(_send, self._bare, head, tree, folder, what, self._emit)
        _, rest = transfers.upload_to_all(self._bare, head, others, self._addresses, folder, send)
        reached = (host for group in groups if group[0] not in rest.failures for host in group)
        return list(dict.fromkeys([head, *reached]))

    def _spread(self, sender: str, image: Found, lacking: list[str]) -> None:
        self._require_room({sender: False, **dict.fromkeys(lacking, True)}, image["bytes"])
        self._emit(Progress(sender, "saving the image"))
        engine = self._engines[sender]
        name = self._bare.call(sender, images.save, engine=engine, source=self._source, image_id=image["id"])
        self._emit(Progress(sender, "has the image", True))
        _pass_on(self._bare, sender, lacking, self._addresses, self._folder, name, "the image", self._emit)
        _require_one_id(self._bare.each(lacking, self._load).or_raise(), sender, image)

    def _load(self, host: str) -> Found:
        self._emit(Progress(host, "loading the image"))
        found = self._bare.call(host, images.load, engine=self._engines[host], source=self._source)
        self._emit(Progress(host, "has the image", True))
        return found

    def _require_room(self, loads: Mapping[str, bool], size: int, is_loaded_in_place: bool = False) -> None:
        shortages = self._shortages(loads, size, is_loaded_in_place).or_raise()
        if findings := [found[0] for found in shortages.values() if found]:
            raise Failure(*findings)

    def _shortages(
        self, loads: Mapping[str, bool], size: int, is_loaded_in_place: bool = False
    ) -> Outcomes[list[Finding]]:
        """`loads` says of each host whether the image goes into its engine's store, beside the file in its home."""

        def shortages(name: str) -> Iterator[Finding]:
            engine = self._engines[name]
            room = self._bare.call(name, images.measure_room, engine=engine)
            has_the_file = not loads[name] and (engine["kind"] == "apptainer" or bool(self._image.digest))
            in_home = (
                0 if has_the_file or is_loaded_in_place else size * (2 if loads[name] and room["is_one_disk"] else 1)
            )
            for place, needed, free in (
                ("~", in_home, room["home"]),
                (engine["store"], size * loads[name], room["store"]),
            ):
                if free is not None and free < needed:
                    yield transfers.no_room([name], place, needed, free, images.ROOM_REMEDY)

        return self._bare.each(loads, lambda name: list(shortages(name)))

    def _delete_archives(self) -> None:
        # One that is left is only a waste of space, and goes at the next start.
        self._bare.call_each(self._engines, images.delete_archive, source=self._source)

    @property
    def _folder(self) -> str:
        return image_folder(self._source)


def _require_one_id(loaded: Mapping[str, Found], sender: str, image: Found) -> None:
    if others := [name for name, found in loaded.items() if found["id"] != image["id"]]:
        message = f"Its engine gave the image another id than it has on {sender}."
        raise Failure(error("image-failed", others, message, "Use one version and kind of store on all hosts."))


def lay_ray_over(fleet: Fleet, planned: PlanResult, emit: Emit) -> None:
    """Installs Ray beside an image that has none, on each host that lacks it.

    A host that has the overlay passes it on, so that one which is added later gets the same Ray.
    """
    assert planned.plan
    overlays = {name: facts.ray_overlay for name, facts in planned.facts.items() if facts.ray_overlay}
    sender = next((name for name, overlay in overlays.items() if overlay.is_laid), None)
    lacking = [name for name, overlay in overlays.items() if not overlay.is_laid]
    wanted = overlays[lacking[0]]
    packages = f"{image_folder(os.path.basename(wanted.folder))}/packages"
    if not sender:
        emit(Note("The image has no Ray, so one is laid over it."))
        overlay, sender = Overlay(Platform(wanted.python, wanted.machine, wanted.glibc), {}, None, False), lacking[0]
        tree = trees.scan(overlay.install(overlay.resolve([ray_versions.REQUIREMENT], [])))
        _send(fleet, sender, tree, packages, "Ray", emit)
    addresses = {host.name: host.address for host in planned.plan.hosts}
    _pass_on(fleet, sender, [name for name in lacking if name != sender], addresses, packages, "", "Ray", emit)
    fleet.each(lacking, lambda name: fleet.call(name, ray_overlay.finish, folder=overlays[name].folder)).or_raise()


def _send(fleet: Fleet, host: str, tree: trees.Tree, folder: str, what: str, emit: Emit) -> Report:
    report = transfers.upload_to(fleet, host, folder, tree, what, emit)
    if report["failed"]:
        raise Failure(*transfers.of_names_left([host], [], report["failed"]))
    return report


def _pass_on(
    fleet: Fleet,
    sender: str,
    hosts: Sequence[str],
    addresses: Mapping[str, str],
    folder: str,
    only: str,
    what: str,
    emit: Emit,
) -> None:
    """Copies a folder in the sender's home, or one name in it, to each other home."""
    groups, unreached = sharing.groups(fleet, dict.fromkeys([sender, *hosts], folder))
    if unreached:
        raise Failure(*unreached)
    if others := [group[0] for group in groups if sender not in group]:
        size = fleet.call(sender, operations.choose_to_offer, folder=folder, only=only)
        meter = transfers.Meter(f"Sending {what} to the other hosts", size * len(others), emit)
        transfers.spread(fleet, sender, others, addresses, folder, meter=meter).or_raise()
