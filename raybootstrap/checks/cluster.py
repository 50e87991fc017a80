"""The facts of all hosts, with the views of them that several checks need."""

import re
from collections.abc import Mapping

from raybootstrap.core.gpu import report
from raybootstrap.model import ifname
from raybootstrap.model.fabric import fabric_of, reconciled
from raybootstrap.model.facts import HostFacts, Survey
from raybootstrap.model.inventory import Host, Inventory
from raybootstrap.model.nvidia_smi import Gpu


class ClusterFacts:
    def __init__(self, inventory: Inventory, survey: Survey) -> None:
        self.survey, self.has_image = survey, bool(inventory.image)
        self.hosts = {host.name: host for host in inventory.hosts if host.name in survey.hosts}
        self.facts = {name: survey.hosts[name] for name in self.hosts}
        self.gpus = {name: cards for name, host in self.hosts.items() if (cards := usable_gpus(host, self.facts[name]))}
        # Beside GPU hosts, one without GPUs runs no ranks, and may differ as it likes.
        self.training = list(self.gpus or self.hosts)
        # What the user or the site has set, before any of ours.
        self.settings = {name: _settings(host, self.facts[name]) for name, host in self.hosts.items()}
        versions = {name: self.nccl_version(name) for name in self.hosts}
        self.nccl_versions = {name: ".".join(map(str, version)) for name, version in versions.items() if version}
        # RDMA matters only between GPU hosts.
        peers = self.gpus if len(self.gpus) > 1 else {}
        self.fabrics = reconciled({name: fabric_of(self.facts[name], self.settings[name]) for name in peers})

    def gpu_report(self, name: str) -> tuple[report.GpuReport, list[report.Gpu]]:
        """Returns the host's GPU report, and those of its GPUs that jobs will get."""
        read, usable = self.facts[name].gpu_report.read(), {gpu.uuid for gpu in self.gpus[name]}
        return read, [gpu for gpu in read.gpus if gpu.uuid in usable]

    def nccl_version(self, name: str) -> tuple[int, int, int] | None:
        answer = self.survey.nccl.get(name)
        if not (found := answer and re.search(r"version code (\d+)", answer.stdout)):
            return None
        # Before 2.9, the minor version had one digit.
        major, rest = divmod(int(found[1]), 10_000 if int(found[1]) >= 10_000 else 1000)
        return major, *divmod(rest, 100)


def usable_gpus(host: Host, facts: HostFacts) -> list[Gpu]:
    """Returns the GPUs that jobs will get. CUDA finds none if CUDA_VISIBLE_DEVICES names one twice."""
    gpus = named_gpus(host, facts)
    return [] if repeated_gpu(gpus) else gpus


def named_gpus(host: Host, facts: HostFacts) -> list[Gpu]:
    """Lists the GPUs in CUDA_VISIBLE_DEVICES, or all. Like CUDA, it stops at the first entry that it does not know."""
    gpus = facts.gpu_report.parse()[0] if host.gpus != 0 else []
    mask = (facts.env | host.env).get("CUDA_VISIBLE_DEVICES")
    if mask is None or mask == "all":
        return gpus
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in mask.split(",")):
        named = (gpu for gpu in gpus if entry == str(gpu.index) or (entry[4:] and gpu.uuid.startswith(entry)))
        if not (gpu := next(named, None)):
            break
        visible.append(gpu)
    return visible


def repeated_gpu(gpus: list[Gpu]) -> Gpu | None:
    return next((gpu for position, gpu in enumerate(gpus) if gpu in gpus[:position]), None)


def _settings(host: Host, facts: HostFacts) -> Mapping[str, str]:
    return {name: value for name, (value, _) in ifname.site_settings(facts).items()} | host.env
