"""Recognises the host files that raybootstrap does not read, so that a refusal names the format."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from raybootstrap.core.findings import UsageFailure
from raybootstrap.model.inventory_file import InventoryFile
from raybootstrap.sources import addresses
from raybootstrap.sources.mistakes import Mistakes, suggestion
from raybootstrap.sources.validation import OTHER_WORDS

LIST_THEM = "List the hosts in a new file, one name or user@host on each line."
SAVE_AS_CSV = "Save it as CSV, with a header like name,ip."
USE_SLURM = "Inside an allocation, use `raybootstrap slurm`. For SSH, list the nodes: sinfo -h -o %N > hosts.txt"
ADD_A_HEADER = (
    "Add a first line that names the columns, like name,ip,user. Or list one host a line, with # before remarks."
)
# A file shows what it is near its start.
CHARACTERS_SEARCHED, LONGEST_LINE = 100_000, 1000


class Format(NamedTuple):
    name: str
    remedy: str = LIST_THEM

    def refusal(self, line: int, mistakes: Mistakes, problem: str = "") -> UsageFailure:
        text = f"this looks like {self.name}, which raybootstrap does not read"
        return mistakes.fatal_alone(line, f"{problem}: {text}" if problem else text, self.remedy)


HEADERLESS_TABLE = Format("a table with no header of known column names", ADD_A_HEADER)
HEADERLESS_CSV = Format("a CSV table with no header of known column names", ADD_A_HEADER)
SLOT_LIST = Format("a PBS or LSF node file, with a line for each slot", "List each host once: uniq FILE > hosts.txt")
CLUSTERSHELL = Format("ClusterShell's groups", "List one group's hosts: nodeset -f @GROUP > hosts.txt")
SSH_CONFIG = Format(
    "an ssh_config file", "List the names of its hosts, one on each line. Their settings in ~/.ssh/config apply."
)
AWS_CLI = Format("the output of the AWS CLI", "Use `ec2:` in an inventory, which finds the instances.")
SETTINGS_FILE = Format("a TOML, INI or Terraform file of settings")

BY_FIRST_BYTES = {
    b"PK\x03\x04": Format("a spreadsheet (xlsx or ods) or another zip archive", SAVE_AS_CSV),
    b"\xd0\xcf\x11\xe0": Format("an Excel spreadsheet (xls) or another Office file", SAVE_AS_CSV),
    b"%PDF-": Format("a PDF file"),
    b"{\\rtf": Format("an RTF document", "Save it as plain text."),
    b"\x1f\x8b": Format("a gzip archive", "Unpack it first."),
}
SSH_KEYWORDS = (
    "HostName|User|Port|Identit\\w+|Proxy\\w+|Forward\\w+|StrictHost\\w+|UserKnown\\w+|ServerAlive\\w+|Control\\w+"
)
# What follows the keyword tells it from a table's header, like `Hostname IP`.
SSH_SETTING = rf"({SSH_KEYWORDS})[ =]+(?! |ip\b|addr|user\b|port\b)"
# Lines that no host list of ours has. Each pattern is matched at the start of a line.
BY_TELLING_LINE = {
    rf"(?i: *(Host|Match)[ =].*\n(\s*#.*\n)*\s*({SSH_SETTING}|Host .*\d))": SSH_CONFIG,
    r"(?i:Host \S.*\n\s* [a-z]+[ =]+\S)": SSH_CONFIG,
    r"(@\S+ )?\S+ +(ssh-|ecdsa-|sk-)\S+ +AAAA": Format("an SSH known_hosts file"),
    r"(ssh-|ecdsa-|sk-)\S+ +AAAA|-----BEGIN ": Format("an SSH key", "Name the file that lists the hosts."),
    r"(?i:(NodeName|PartitionName|SlurmctldHost|ClusterName|SwitchName)=)": Format(
        "Slurm's slurm.conf or the output of scontrol", USE_SLURM
    ),
    r" *(?=.*\b(NODELIST|HOSTNAMES)\b).*\b(PARTITION|AVAIL|STATE|JOBID|NODES)\b": Format(
        "the output of Slurm's sinfo or squeue", USE_SLURM
    ),
    r"\S+ +(up|down) +(infinite|[\d:-]+) +\d+ ": Format("the output of Slurm's sinfo", USE_SLURM),
    r"NAME +(STATUS +ROLES|READY +STATUS)|node/[\w.-]+$|\S+ +(Not)?Ready\S* +\S+ +\w+ +v\d": Format(
        "the output of Kubernetes's kubectl"
    ),
    r"HOST_NAME +(STATUS +JL/U|type +model)|Begin +Host": Format("LSF's list of hosts"),
    r"HOSTNAME +ARCH +NCPU|group_name +@": Format("Grid Engine's (SGE) list of hosts"),
    r" +(state|Mom|ntype|pcpus|np) = ": Format("the output of PBS's pbsnodes"),
    r"RESERVATIONS +\d|INSTANCES +\d|\| +DescribeInstances": AWS_CLI,
    r"rank +\d+ *=": Format("an Open MPI rankfile"),
    r"""\[\[[\w.-]+\]\]|[\w.-]+ *= *(["'\[{]|to(list|map|set)\()|(resource|variable|output) +\"""": SETTINGS_FILE,
    r"(?i:<(\?xml|!doctype|html|table))": Format("an XML or HTML file", SAVE_AS_CSV),
}
# Keys of other tools' documents: at the top level of YAML, or anywhere in JSON.
BY_KEY = {
    r"apiVersion\W+k0sctl": Format("a k0sctl file"),
    r"apiVersion\b": Format("a Kubernetes manifest or the output of kubectl"),
    r"terraform_version\b|sensitive\W+(true|false)": Format(
        "Terraform's state or outputs", "Save one list of addresses: terraform output -json NAME > hosts.json"
    ),
    r"(Reservations|Instances|InstanceId|PrivateIpAddress)\b": AWS_CLI,
    r"(ClusterNodeSummaries|InstanceGroups)\b": Format(
        "AWS HyperPod's list of nodes", "Use `hyperpod:` in an inventory, which finds the nodes."
    ),
    r"current_host\b": Format("SageMaker's resourceconfig.json", "Inside the job, use `raybootstrap sagemaker`."),
    r"_meta\b": Format("the JSON of an Ansible inventory script", "Save `ansible-inventory --list -y` instead."),
    r"type\W+fleet\b|ssh_config\b": Format("a dstack fleet"),
    r"[\w-]+: +@\w": CLUSTERSHELL,
    r"num_nodes\b|resources: *$": Format("a SkyPilot task"),
}
# For a line that a plain list can't have. The first pattern that matches all of it names the format.
BY_STRAY_LINE = {
    r"[^\s,;|]+=.*|\S+ =.*": SETTINGS_FILE,
    r"(\d+(\.\d+){3}|[\da-f]*:[\da-f]*:\S*)( [A-Za-z][\w.-]*)+": Format(
        "an /etc/hosts file or a table with no header",
        "Keep only the cluster's hosts, and add a first line that names the columns, like: ip name",
    ),
    r"\S+ \d+ \S+@\S+.*": Format("a Grid Engine (SGE) hostfile", "Keep its first column: cut -d' ' -f1 FILE"),
    r"\S+( .*)? (np|gpus|ncpus)=\d.*": Format("a PBS or Torque nodes file"),
    r"\S+:\d+ \w+=.*|\S+ (ifhn|binding)=.*": Format("an MPICH machinefile"),
    r"\S+ \d+( \S+ \d+)*": Format("an LSF host file or a table with no header", ADD_A_HEADER),
    r"[^\s,;|]+ [A-Za-z][\w-]*(=[^\s,]*)?,\S+|\S+\] [A-Za-z]\S*": Format("a genders file"),
    r"[^\s,;|]+ [a-z][a-z_-]*": Format(
        "a pssh host file, a genders file or a table with no header",
        "Write user@host, or add a first line that names the columns, like: host user. Put # before a remark.",
    ),
    r".*[;|].*": HEADERLESS_TABLE,
    r".*,.*": HEADERLESS_CSV,
    r"\S+( [^\s=]+)+": HEADERLESS_TABLE,
}


def refuse_by_first_bytes(path: Path, mistakes: Mistakes) -> None:
    try:
        # A pipe can be read only once.
        if not path.is_file():
            return
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as problem:
        raise mistakes.fatal(0, f"it can't be read: {problem.strerror}", "Check the path.") from None
    for mark, other in BY_FIRST_BYTES.items():
        if start.startswith(mark):
            raise other.refusal(0, mistakes)


def refuse_by_telling_line(text: str, mistakes: Mistakes) -> None:
    start = _start_of(text)
    for pattern, other in BY_TELLING_LINE.items():
        if found := re.search(f"^(?!#)(?:{pattern})", start, re.MULTILINE):
            raise other.refusal(start.count("\n", 0, found.start()) + 1, mistakes)


def of_keys(text: str) -> Format | None:
    start = text[:CHARACTERS_SEARCHED]
    before = r'[{,]\s*"' if start.lstrip().startswith(("{", "[")) else "^"
    for pattern, other in BY_KEY.items():
        if re.search(f"{before}(?:{pattern})", start, re.MULTILINE):
            return other
    return None


def of_stray_line(line: str) -> Format | None:
    words = " ".join(line[:LONGEST_LINE].split())
    return next((other for pattern, other in BY_STRAY_LINE.items() if re.fullmatch(pattern, words)), None)


def of_data(data: Any) -> Format | None:
    """Names the format of YAML or JSON that only its shape gives away."""
    if isinstance(data, list):
        if any(isinstance(item, dict) and "hosts" in item for item in data):
            return Format("an Ansible playbook", "Name its inventory instead.")
        return HEADERLESS_TABLE if any(isinstance(item, list) for item in data) else None
    if not isinstance(data, dict) or not data or any(map(_is_like_our_key, data)):
        return None
    values = list(data.values())
    if "all" not in data and all(_is_node_pool(value) for value in values):
        return Format("SkyPilot's SSH node pools", "Keep one pool's list, under a top-level `hosts:`.")
    if all(isinstance(value, str) and addresses.is_ip(value) for value in values):
        return Format("a mapping of names to addresses", "Write it as CSV, with the header name,ip.")
    if all(isinstance(value, str) or _is_group_source(value) for value in values):
        return CLUSTERSHELL
    return None


def _start_of(text: str) -> str:
    """Returns the first lines, each cut short and with spaces for tabs, so that no pattern takes long."""
    lines = text[:CHARACTERS_SEARCHED].replace("\t", " ").split("\n")
    return "\n".join(line[:LONGEST_LINE].rstrip() for line in lines)


def _is_like_our_key(key: str) -> bool:
    return key in OTHER_WORDS or key.lower() in InventoryFile.model_fields or bool(suggestion(key, ["hosts"]))


def _is_node_pool(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("hosts"), list) and not {"vars", "children"} & set(value)


def _is_group_source(value: Any) -> bool:
    if not isinstance(value, dict) or not value or {"hosts", "vars", "children", "type"} & set(value):
        return False
    return all(isinstance(members, str) for members in value.values())
