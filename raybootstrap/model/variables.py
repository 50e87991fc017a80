"""Which variables' values may be shown. A secret can have any name, so the rest are hidden."""

import re
from collections.abc import Mapping, Sequence

HIDDEN = "(hidden)"
# These hold paths, hosts or switches.
HARMLESS = re.compile(
    r"(LD_LIBRARY_|PYTHON)?PATH|LD_PRELOAD|TMPDIR|HF_HOME|(?i:no_proxy)|TOKENIZERS_PARALLELISM"
    r"|RAY_AUTH_(MODE|TOKEN_PATH)|RAY_TLS_(CA_CERT|SERVER_CERT|SERVER_KEY)|TP_SOCKET_IFNAME|SPT_NOENV|\w+_METRIC_PORT"
)
# So do the settings of these libraries, unless the name or the value suggests otherwise.
SETTING = re.compile(r"(NCCL|GLOO|CUDA|TORCH|PYTORCH|FI|UCX|OMP|MKL|RAY|VLLM)_\w*|PYTHON[A-Z]+")
SECRET_NAME = re.compile(
    r"TOKEN(?!_PATH|IZER)|SECRET|PASSW|CREDENTIAL|(?<![A-Z])(KEY|(PAT|PASS|PWD|AUTH|DSN)(?![A-Z]))|APIKEY|WEBHOOK"
    r"|HEADERS|COOKIE",
    re.IGNORECASE,
)
SECRET_VALUE = re.compile(r"://|:.*@|[A-Za-z0-9]{20}")
NCCL_SETTING = re.compile(r"^(NCCL_\w+)=(.*)$", re.MULTILINE)


def shown(name: str, value: str) -> str:
    is_setting = SETTING.fullmatch(name) and not SECRET_NAME.search(name) and not SECRET_VALUE.search(value)
    return value if is_setting or not value or HARMLESS.fullmatch(name) else HIDDEN


def redacted(env: Mapping[str, str]) -> dict[str, str]:
    return {name: shown(name, value) for name, value in env.items()}


def redacted_arguments(arguments: Sequence[str]) -> tuple[str, ...]:
    """Hides each option's value if the option or the value looks like a secret's."""
    words, option = [], ""
    for argument in arguments:
        start, value = "", argument
        if argument.startswith("--"):
            option, equals, value = argument.partition("=")
            start = option + equals
        is_secret = SECRET_NAME.search(f"{option} {value}") or SECRET_VALUE.search(value)
        words.append(start + (HIDDEN if value and is_secret else value))
    return tuple(words)


def redacted_nccl_file(text: str) -> str:
    """Keeps only the settings, since a comment may hold anything."""
    return "\n".join(f"{name}={shown(name, value)}" for name, value in NCCL_SETTING.findall(text))
