"""GPUs that answer, but are not fit to train on, or not like their peers."""

from collections.abc import Iterable, Iterator

from raybootstrap.checks.cluster import ClusterFacts
from raybootstrap.checks.gpus import occupants
from raybootstrap.core.compare import grouped, odd_ones, table
from raybootstrap.core.findings import Finding, error, warning

OLDEST_DRIVER_FOR_CUDA = {"11": 450, "12": 525, "13": 580}
START_FABRIC_MANAGER = "Run: sudo systemctl restart nvidia-fabricmanager (its version must be the driver's)"


def fabric_manager_runs(cluster: ClusterFacts) -> Iterator[Finding]:
    for name in cluster.gpus:
        report = cluster.facts[name].gpu_report
        states = {
            index: tuple(values) for index, values in report.rows(report.fabric).items() if "N/A" not in values[0]
        }
        if unready := {index: state for index, state in states.items() if state != ("Completed", "Success")}:
            message = (
                f"The NVLink fabric of GPU {_numbers(unready)} is not ready: {', '.join(next(iter(unready.values())))}."
            )
            yield error("fabric-manager-down", [name], message, START_FABRIC_MANAGER)
        elif not states and report.fabric_manager_runs is False:
            message = "It has NVSwitches and no Fabric Manager, so CUDA will not start."
            yield error("fabric-manager-down", [name], message, START_FABRIC_MANAGER)


def gpus_are_fit(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, cards in cluster.gpus.items():
        report, used = cluster.facts[name].gpu_report, {gpu.index for gpu in cards}
        rows = {index: values for index, values in report.rows(report.health).items() if index in used}
        if barred := [index for index, (mode, *_) in rows.items() if mode == "Prohibited"]:
            message = f"GPU {_numbers(barred)} is in the Prohibited compute mode."
            yield error("gpu-prohibited", [name], message, "Run: sudo nvidia-smi -c DEFAULT")
        if damaged := [index for index, (*_, errors) in rows.items() if errors.isdigit() and int(errors)]:
            message = f"GPU {_numbers(damaged)} has had uncorrectable memory errors since its last reset."
            yield warning("gpu-memory-errors", [name], message, "Reboot the host. If they return, replace the GPU.")


def gpus_are_free(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, cards in cluster.gpus.items():
        facts = cluster.facts[name]
        # On a running node, they may well be this cluster's own jobs.
        if not (facts.node and facts.node.running) and (
            users := occupants(facts.gpu_report, {gpu.uuid for gpu in cards})
        ):
            remedy = "End that work, or list the free GPUs in CUDA_VISIBLE_DEVICES in the host's `env`."
            yield warning("gpus-in-use", [name], f"Other work holds {', '.join(users)}, and Ray won't know.", remedy)


def drivers_agree(cluster: ClusterFacts) -> Iterator[Finding]:
    for names in _by_model(cluster):
        drivers = {name: cluster.gpus[name][0].driver for name in names}
        if odd := odd_ones(drivers):
            remedy = f"Install driver {next(iter(grouped(drivers)))} there."
            yield warning("driver-version-mismatch", odd, f"The driver differs on like GPUs:{table(drivers)}", remedy)


def driver_suits_torch(cluster: ClusterFacts) -> Iterator[Finding]:
    for name, (gpu, *_) in cluster.gpus.items():
        python, major = cluster.facts[name].python, gpu.driver.partition(".")[0]
        needed = OLDEST_DRIVER_FOR_CUDA.get(((python and python.torch_cuda) or "").partition(".")[0], 0)
        has_compatibility_package = "compat" in cluster.settings[name].get("LD_LIBRARY_PATH", "")
        if python and major.isdigit() and int(major) < needed and not has_compatibility_package:
            message = f"torch is built for CUDA {python.torch_cuda}, which needs driver {needed}; it has {gpu.driver}."
            yield warning("driver-too-old", [name], message, "Upgrade the driver, or install torch for an older CUDA.")


def counts_agree(cluster: ClusterFacts) -> Iterator[Finding]:
    """Only where most of its like have more, and the inventory does not say what to expect."""
    found = {name: len(cluster.facts[name].gpu_report.parse()[0]) for name in cluster.gpus}
    for names in _by_model(cluster):
        counts = {name: found[name] for name in names}
        usual, having = next(iter(grouped(counts).items()))
        short = [name for name in names if counts[name] < usual and cluster.hosts[name].gpus is None]
        if short and len(having) > len(names) / 2:
            remedy = "Look for a lost GPU in `dmesg` and `lspci`. If it is meant, give the host its own `gpus:`."
            yield warning("gpu-count-mismatch", short, f"It has fewer GPUs than its peers:{table(counts)}", remedy)


def _by_model(cluster: ClusterFacts) -> Iterable[list[str]]:
    return grouped({name: cards[0].name for name, cards in cluster.gpus.items()}).values()


def _numbers(indices: Iterable[int]) -> str:
    return ", ".join(map(str, indices))
