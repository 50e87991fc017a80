"""`exec` and `env`: the cluster's environment, for a command or for a shell."""

from collections.abc import Sequence

from raybootstrap.actions import running
from raybootstrap.core.findings import bad_usage, error, merged
from raybootstrap.core.host_ranges import fold
from raybootstrap.model.results import EnvResult, ExecResult, HostOutput
from raybootstrap.onhost.node import commands
from raybootstrap.transport.fleet import Fleet


def execute(fleet: Fleet, command: Sequence[str], hosts: Sequence[str], seconds: float) -> ExecResult:
    if not command:
        raise bad_usage("No command was given.", "Put it last, like: raybootstrap exec -- nvidia-smi -L")
    if unknown := [name for name in hosts if name not in fleet.hosts]:
        raise bad_usage(f"{fold(unknown)} is not in the inventory.", f"Its hosts are {fold(fleet.hosts)}.")

    def run(name: str) -> HostOutput:
        output = fleet.call(name, commands.run, argv=list(command), seconds=seconds, login=login_of(fleet, name))
        return HostOutput(name=name, **output)

    outcomes = fleet.each(dict.fromkeys(hosts or fleet.hosts), run)
    findings = outcomes.findings
    for outcome in outcomes.values.values():
        if outcome.status is None:
            findings.append(error("command-failed", [outcome.name], f"It ran for {seconds:g} s.", "Raise --timeout."))
        elif outcome.status:
            remedy = "CMD goes through no shell. For one, write: sh -c '...'" if outcome.status == 127 else ""
            findings.append(error("command-failed", [outcome.name], f"It exited with status {outcome.status}.", remedy))
    return ExecResult(hosts=tuple(outcomes.values.values()), findings=merged(findings))


def login_of(fleet: Fleet, name: str) -> commands.Login:
    host = fleet.hosts[name]
    log_in = not (fleet.own_python(host) or host.enter)
    return commands.Login(setup=host.setup, log_in=log_in, has_image=bool(fleet.inventory.image), env=host.env)


def variables(fleet: Fleet) -> EnvResult:
    running.describe(fleet)
    # Left in a shell, these would win over the ones that are set.
    unset = ("RAY_AUTH_TOKEN", "RAY_API_SERVER_ADDRESS")
    return EnvResult(head=fleet.inventory.head, unset=unset, **fleet.ask_head(commands.shell_variables))
