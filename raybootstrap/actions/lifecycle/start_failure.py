"""Explains why Ray did not start, with a remedy that fits the cause."""

import shlex

from raybootstrap.core import ray_start
from raybootstrap.core.findings import Failure, error
from raybootstrap.core.nccl.messages import quoting
from raybootstrap.model import ray_versions
from raybootstrap.model.facts import HostFacts
from raybootstrap.model.inventory import Host
from raybootstrap.model.plan import HostPlan
from raybootstrap.model.variables import redacted
from raybootstrap.onhost.node.start_failure import Evidence
from raybootstrap.planning import environment


class PortTaken(Failure):
    """Something took a planned port after the probe, or holds it without listening."""

    def __init__(self, host: str, port: int, holder: str | None) -> None:
        message = f"Port {port} is in use{f' by {holder}' if holder else ''}, so Ray did not start."
        super().__init__(error("port-in-use", [host], message, "End what holds it, or run `up` again."))
        self.host, self.port = host, port


def explained(code: str, what: str, host: Host, facts: HostFacts, evidence: Evidence, firewall: str | None) -> Failure:
    if evidence["port"]:
        return PortTaken(host.name, evidence["port"], evidence["holder"])
    if cause := ray_start.explain(evidence["log"], _users_ray_variables(host, facts), firewall):
        return Failure(error(code, [host.name], quoting(f"{what}. {cause.sentence}", evidence["log"]), cause.remedy))
    more = f" The ends of all its logs are in {evidence['kept_in']} there." if evidence["kept_in"] else ""
    remedy = f"raybootstrap does not know this cause.{more}"
    return Failure(error(code, [host.name], quoting(f"{what}. Its logs end:", evidence["log"]), remedy))


def unsupported(host: HostPlan, evidence: Evidence) -> Failure:
    install = shlex.join([host.python, "-m", "pip", "install", ray_versions.REQUIREMENT])
    last_line = evidence["log"][-1].removeprefix("ray start: ")
    return Failure(error("ray-unsupported", [host.name], f"{last_line}, which we need.", f"Run: {install}"))


def _users_ray_variables(host: Host, facts: HostFacts) -> dict[str, tuple[str, str]]:
    """Maps each RAY_ variable that raybootstrap did not set to its value and origin."""
    ours = {*environment.UNSET, *environment.ALWAYS, "RAY_AUTH_TOKEN_PATH"}
    inherited = {name: (value, "its login shell") for name, value in redacted(facts.env).items() if name not in ours}
    settings = inherited | {name: (value, "the inventory") for name, value in redacted(host.env).items()}
    return {name: setting for name, setting in settings.items() if name.startswith("RAY_")}
