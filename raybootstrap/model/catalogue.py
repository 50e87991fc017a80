"""Every finding code, with its cause and its remedy. `raybootstrap findings` prints it, for the docs too."""

from collections.abc import Collection, Iterable

from raybootstrap.core.findings import Finding

Section = dict[str, tuple[str, str]]

# These leave nothing to start, or are met after the plan, so `ignore` does not apply.
FIRM: dict[str, Section] = {
    "Usage": {
        "bad-usage": ("The command line is wrong.", "See the command's `--help`."),
        "inventory-invalid": ("The inventory has a mistake.", "Mend the line that is named."),
        "interrupted": ("Ctrl-C was pressed.", "An attached job goes on; `stop` ends it."),
        "local-error": ("A file on this machine could not be used.", "Mend what is named."),
        "internal-error": ("raybootstrap has a bug.", "Report it, with `--verbose`."),
    },
    "Reaching hosts": {
        "host-unreachable": ("No connection, or it was lost.", "Make `ssh HOST` work."),
        "host-key-unknown": ("The host is not in known_hosts.", "Log in once, or pass `--accept-new-host-keys`."),
        "host-key-changed": ("Its key differs from the record, or is revoked.", "Find out why; then `ssh-keygen -R`."),
        "ssh-login-failed": ("No key was accepted.", "Check `user` and `key`; `ssh-add` an encrypted key."),
        "host-refused": ("A step failed on the host.", "Mend what is named."),
        "enter-failed": ("`enter` gave no shell.", "Start the container; give `docker exec` its -i."),
        "command-failed": ("The command of `exec` failed, or ran out of time.", "See its output."),
        "duplicate-host": ("One machine is listed under two names.", "List it once."),
    },
    "Making a plan": {
        "setup-failed": ("A line of `setup` failed.", "Run the lines by hand there."),
        "python-missing": ("There is no Python 3.8, or `python` is wrong.", "Install one, or mend the path."),
        "python-ambiguous": ("Several Pythons off PATH have Ray.", "Set `python`."),
        "ray-missing": ("No Python has Ray.", "Install `ray[default]`, or set `python`, `setup` or `runtime`."),
        "runtime-failed": ("`runtime` could not be fetched, resolved or built.", "Mend what uv or pip names."),
        "container-not-lasting": ("`enter` makes a new container each time.", "Join one that stays."),
        "too-few-hosts": ("`--min-hosts` is not met, or the named head is broken.", "Mend hosts, or lower it."),
        "network-missing": ("No running NIC fits.", "Bring the link up, or mend `network` or `interface`."),
        "network-unreachable": ("No network joins every host.", "Mend the link, or open the ports that are listed."),
        "port-in-use": ("A fixed port, or every block of ports, is taken.", "Change or remove `ray.port`."),
        "temp-dir-unusable": ("No local folder can hold Ray's sockets.", "Set `ray.temp_dir` to a short path."),
    },
    "Starting and stopping": {
        "ray-start-failed": ("`ray start` failed or hung.", "Mend what its log names."),
        "ray-rejects-jobs": ("Ray runs, but takes no job.", "Mend what its agent's log names."),
        "host-not-joined": ("Ray does not show the host, or its GPUs.", "Run `up`."),
        "host-lost": ("A host or container, or Ray on it, died.", "See its log; then run `up`."),
        "cluster-down": ("The head is not running.", "Run `up`."),
        "cluster-locked": ("Another `up` or `down` has run for minutes.", "Let it end, or interrupt it."),
        "host-left-out": ("`--min-hosts` went on without it.", "Mend it, and run `up`."),
        "jobs-running": ("The command would kill jobs.", "`stop` them, or pass `--force`."),
        "processes-left": ("Processes survived SIGKILL.", "Reboot the host."),
    },
    "The collective test": {
        "no-gpus": ("NCCL needs GPUs.", "Pass `--backend gloo`, or set `gpus: 0`."),
        "torch-missing": ("The test needs torch.", "Install it on the hosts."),
        "torch-without-cuda": ("torch is a CPU build.", "Install a CUDA build."),
        "check-skipped": ("`up` verified nothing: no torch, or busy GPUs.", "Run `check-nccl` later."),
        "collective-timeout": ("A deadline passed.", "Look at the rank that was behind, or raise the deadline."),
        "collective-failed": ("A rank died.", "Read its last lines."),
        "collective-wrong-values": ("Data was corrupted.", "Do not train on the culprit."),
        "nccl-on-sockets": ("Every host has RDMA, and NCCL used TCP.", "Install its libraries, or turn RDMA off."),
        "nccl-not-tested": ("The test ran on gloo.", "Run `check-nccl` on GPUs."),
        "single-rank": ("One rank tests no link.", "None is needed."),
        "check-limited": ("Larger sizes did not fit memory or time.", "Raise `--budget`."),
    },
    "The culprit": {
        "bad-gpu": ("One GPU fails, and others beside it pass.", "Look for Xid in `dmesg`; `--exclude` its host."),
        "bad-host": ("A host fails by itself, or with every good one.", "Mend it; `--exclude` it meanwhile."),
        "bad-link": ("Two good hosts fail together.", "Check the path between them."),
        "cluster-fault": ("No one host or link explains the failure.", "Look at what the hosts share."),
        "culprit-unknown": ("Two hosts fail together, and there is no third.", "Try each with another."),
        "setting-helps": ("The failed trial passes under another NCCL setting.", "Mend the cause, or set it."),
        "no-setting-helps": ("It fails with P2P, NVLS or RDMA off too.", "None is needed."),
        "not-reproduced": ("The failure did not come again.", "Run the check again."),
        "busbw-too-low": ("All-reduce is under `--min-busbw`.", "Look at the slow host, or run `--pairs`."),
    },
    "A stuck job": {
        "odd-rank": ("A rank is elsewhere than the rest.", "Look at the line that is named."),
        "rank-stopped": ("A process is stopped by a signal.", "Send it SIGCONT."),
        "rank-missing": ("A rank has exited, or never started.", "Read its log."),
        "waiting-for-resources": ("Ray has not placed the job, or a part of it.", "Ask for less, or free some."),
        "no-odd-rank": ("No rank stands out.", "If it stays so, stop it and run `check-nccl`."),
        "job-at-work": ("Its stacks or collectives move on.", "None is needed."),
        "no-stacks": ("No Python stack could be read.", "Use a debugger."),
        "job-ended": ("There is nothing to diagnose.", "None is needed."),
    },
    "Jobs": {
        "job-cannot-fit": ("The cluster is too small for the job.", "Ask for less."),
        "working-dir-too-large": ("Over 100 MiB or 100,000 files.", "Ignore the largest, or use `--cwd`."),
        "job-failed": ("A process failed, or a host was lost.", "Start from the first failure, which is named."),
        "job-stopped": ("It was stopped, or ran out of time.", "None is needed."),
        "job-not-found": ("There is no such job.", "See `jobs`."),
        "job-not-stopped": ("It outlived its grace and the kill.", "Run `down --force`."),
        "output-not-found": ("`fetch` found no such file.", "Give a path within the job's folder."),
        "outputs-differ": ("Hosts hold different files of one name.", "Pick among the copies."),
    },
    "Finding hosts on AWS": {
        "aws-no-credentials": ("There are none, or they have expired.", "Log in to AWS."),
        "aws-no-permission": ("IAM denies a call.", "Add the policy in aws.md."),
        "aws-no-matches": ("Nothing that is running matches.", "Check the region, tags or groups."),
        "aws-no-address": ("An instance lacks the address asked for.", "Set `ssm: true`, or change `address`."),
        "aws-error": ("AWS failed, or stayed busy.", "Try again."),
        "sagemaker-config": ("SageMaker's files are missing or damaged.", "Run it inside a training job."),
        "host-missing": ("A container had not joined by `--wait`.", "See its log, or wait longer."),
    },
}
IGNORABLE: dict[str, Section] = {
    "Software": {
        "login-shell-failed": ("A start-up file hangs or exits.", "Mend it, or use `setup`."),
        "ray-incomplete": ("Ray lacks what its dashboard needs.", "Install `ray[default]`."),
        "ray-without-token": ("Ray before 2.52 has no authentication.", "Upgrade Ray."),
        "ray-version-mismatch": ("Ray differs between hosts.", "Install one version."),
        "python-version-mismatch": ("Python differs, if only by a patch.", "Install one version."),
        "torch-version-mismatch": ("torch differs between hosts.", "Install one version."),
        "harmful-variable": ("A variable slows or breaks training.", "Remove it from where it is set."),
    },
    "The host": {
        "limit-too-low": ("A hard limit on files or processes is under 8,192.", "Raise it in limits.d."),
        "shm-too-small": ("/dev/shm has under 1 GiB free.", "Remount it larger, or use `--shm-size`."),
        "disk-nearly-full": ("Ray's folder has under 1 GiB, or the home under 256 MiB.", "Free some space."),
        "mount-hangs": ("A mount does not answer.", "Mend its server, or detach it."),
        "logout-removes-shm": ("logind's RemoveIPC is on.", "Run `loginctl enable-linger`."),
        "logout-kills-work": ("logind's KillUserProcesses is on.", "Exclude the user in logind.conf."),
        "clock-skew": ("Its clock is over 5 s off.", "Turn NTP on."),
        "host-left-running": ("Ray may run on a host that is not listed.", "Run `up`, once it can be reached."),
    },
    "GPUs": {
        "gpu-driver-broken": ("nvidia-smi fails, hangs, is missing, or has lost a GPU.", "Most often, reboot."),
        "gpu-count-mismatch": ("Its count is not the inventory's, or below its peers'.", "Look for a lost GPU."),
        "gpus-hidden": ("The login shell sets CUDA_VISIBLE_DEVICES.", "Unset it, or put it in `env`."),
        "gpus-in-use": ("Other work holds a GPU.", "Wait for it, or end it."),
        "gpu-mig-enabled": ("MIG is on.", "Turn it off."),
        "gpu-prohibited": ("The compute mode bars all work.", "Run `nvidia-smi -c DEFAULT`."),
        "gpu-memory-errors": ("A GPU has had uncorrectable errors.", "Reboot; replace it if they return."),
        "fabric-manager-down": ("The NVSwitches are not set up.", "Restart nvidia-fabricmanager."),
        "driver-version-mismatch": ("Like GPUs have different drivers.", "Install one version."),
        "driver-too-old": ("torch's CUDA needs a newer driver.", "Upgrade it, or downgrade torch."),
    },
    "The network": {
        "slower-network": ("One host keeps all off a faster network.", "Mend its link, or set `network`."),
        "container-network": ("A container lacks the host's network.", "Start it with `--network host`."),
        "ports-blocked": ("A firewall blocks Ray's planned ports.", "Open the ports that are listed."),
        "mtu-mismatch": ("MTUs differ; an error if transfers stall.", "Set one MTU."),
        "mtu-black-hole": ("The path drops large packets.", "Raise the switch's MTU, or lower the NICs'."),
        "link-speed-mismatch": ("One link is slower than the rest.", "Check its cable."),
        "interface-not-routed": ("The kernel sends by another NIC than the one named.", "Remove `interface`."),
        "secondary-address": ("The address is not its NIC's first.", "Use the first."),
        "per-host-interface": ("No one NCCL_SOCKET_IFNAME suits all hosts.", "With vLLM, rename the NICs."),
        "site-interface-overridden": ("The host's own NCCL_SOCKET_IFNAME does not work.", "Remove it."),
        "interface-override": ("Your value selects nothing, loopback or another NIC.", "Leave it out."),
    },
    "Bandwidth": {
        "slow-host": ("It reaches under half of its peers' bandwidth.", "Check its NIC; `--exclude` it meanwhile."),
        "slow-link": ("Two good hosts are slow together.", "Check the switches between them."),
        "below-line-rate": ("All-reduce gets under half of what the links carry.", "Look for other traffic."),
        "slower-than-before": ("It is well under the last like check.", "Look for what has changed."),
    },
    "NCCL and RDMA": {
        "nccl-wrong-interface": ("NCCL itself picks another NIC than planned.", "Remove the setting that misleads it."),
        "nccl-log-unread": ("NCCL did not name its interface.", "Run with NCCL_DEBUG=INFO."),
        "nccl-version-mismatch": ("NCCL differs between hosts.", "Install one version."),
        "nccl-settings-differ": ("A setting that ranks must share differs.", "Set it once, in `env`."),
        "rdma-down": ("RDMA is down or absent here, and up elsewhere.", "Check with `ibstat`."),
        "rdma-mismatch": ("Hosts have different kinds of fabric.", "Set NCCL_NET to Socket."),
        "rdma-degraded": ("Fewer or slower ports than its peers.", "Compare `ibstat`."),
        "rdma-hca-unmatched": ("NCCL_IB_HCA selects no active port.", "Remove it."),
        "rdma-mixed-links": ("InfiniBand and RoCE are both active.", "Set NCCL_IB_HCA."),
        "roce-gid-wrong": ("A fixed GID index is wrong on this host.", "Remove NCCL_IB_GID_INDEX."),
        "memlock-limited": ("Under 1 GiB may be locked on an RDMA host.", "Lift the limit."),
        "efa-plugin-missing": ("EFA without aws-ofi-nccl.", "Run AWS's EFA installer."),
    },
    "Instances": {
        "instance-not-running": ("A matching instance is left out.", "Start it, or wait."),
        "efa-not-attached": ("The type supports EFA, and none is attached.", "Attach one."),
        "zones-differ": ("EFA does not cross zones.", "Launch in one zone."),
        "efa-security-group": ("The group lacks the rule that names itself.", "Add it, in and out."),
        "efa-not-checked": ("A call for the EFA checks failed.", "Add the policy in aws.md."),
    },
}
IGNORABLE_CODES = [code for section in IGNORABLE.values() for code in section]


def overridden(findings: Iterable[Finding], ignored: Collection[str]) -> list[Finding]:
    """What is ignored is still shown, as information."""
    return [
        one.model_copy(update={"severity": "info", "message": f"(ignored) {one.message}"})
        if one.code in ignored
        else one
        for one in findings
    ]


def as_markdown() -> str:
    lines = ["# Findings", "", "A finding names the hosts to blame, the evidence and a remedy. Its code is stable."]
    parts = {
        "Codes that `--ignore CODE`, or `ignore:` in the inventory, turns into information": IGNORABLE,
        "Codes that can't be ignored": FIRM,
    }
    for title, sections in parts.items():
        lines += ["", f"## {title}"]
        for name, section in sections.items():
            lines += ["", f"### {name}", "", "| Code | Cause | Remedy |", "|---|---|---|"]
            lines += [f"| `{code}` | {cause} | {remedy} |" for code, (cause, remedy) in section.items()]
    return "\n".join(lines)
