"""Finds the lines that say why a process failed, among those that don't."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple, Sequence

from raybootstrap.core.nccl.meanings import MEANINGS, Meaning

QUOTE_CHARACTERS, SEARCHED_CHARACTERS = 400, 2000
# NCCL warns of these in runs that pass; torch prints the rest around any error.
HARMLESS = re.compile(
    r"lib wrapper not initialized|(?i:GDR ?Copy)|Could not find real path|Got non-fatal async event|GID table changed"
    r"|commDestroySync|commReclaim|^(\[rank\d+\]: ?)?(frame #\d+: |Exception raised from |Last error:$|\s*$)"
    r"|CUDA kernel errors might be asynchronously|For debugging consider passing|Compile with `TORCH_USE_CUDA_DSA`"
    r"|Search for `cudaError|destroy_process_group\(\) was not called|hostname of the client socket cannot be retrieved"
    r"|Stack trace of the failed collective not found|First PG on this rank|Received a dump signal|preparing to dump"
)
# Why NCCL went on without RDMA. It does not fail for these.
FALLBACK = re.compile(
    r"Failed to open libibverbs|NET/IB : Unable to (open|query)|NET/IB : No device found"
    r"|NET/OFI.*(initialization failed|Initializing plugin failed|Unable to find a protocol|No eligible providers)"
)
LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Connection was likely closed|Call to recv from"
    r"|remote process exited|ncclRemoteError|failed to recv, got 0 bytes",
    re.IGNORECASE,
)
# A rank's own connection, as to S3 or to a data loader, breaks in the same words. torch raises none of these.
OWN_CONNECTION = re.compile(
    r"^(\[rank\d+\]: ?)?(ConnectionResetError|BrokenPipeError|(botocore|urllib3|requests|aiohttp|httpx|http)\.[\w.]+): "
)
WAITED_FOR_A_PEER = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send)|BarrierTimeout: "
    r"|wait timeout after \d+ms, keys|Timed out after \d+ seconds waiting for clients"
)
ERROR_LINE = re.compile(r"^(\[rank\d+\]: ?)?(\s*what\(\):|[\w.]*(Error|Exception|Interrupt)(: |$))")
RANK_MARK, ANY_ERROR = re.compile(r"^\[rank\d+\]: ?"), re.compile(r"[\w.]+(: |$)")
TRACEBACKS_FRAME = re.compile(r'\s+File ".*", line \d+, in ')
PREFIX = re.compile(r"^\[rank\d+\]: ?(\[[EWF]\d+ [^\]]*\] )?|^.* NCCL (WARN|INFO) ")


class Sign(NamedTuple):
    meaning: Meaning
    # The line that matched, and the error that ended the process.
    quotes: list[str]


def is_harmless(line: str) -> bool:
    return bool(HARMLESS.search(line[:SEARCHED_CHARACTERS]))


def bare(line: str) -> str:
    """Returns the line without the rank, time and source file that torch and NCCL put in front."""
    text = PREFIX.sub("", line[:SEARCHED_CHARACTERS]).strip()
    return text if len(text) <= QUOTE_CHARACTERS else f"{text[:QUOTE_CHARACTERS]}..."


def lost_a_peer(lines: Sequence[str]) -> bool:
    """Whether the process's last error is the loss of a peer. One that it got over earlier does not count."""
    return _last_error_has(LOST_A_PEER, lines)


def blames_a_peer(lines: Sequence[str]) -> bool:
    """Whether its last error is that a peer went away, or never came."""
    return lost_a_peer(lines) or _last_error_has(WAITED_FOR_A_PEER, lines)


def _last_error_has(pattern: re.Pattern[str], lines: Sequence[str]) -> bool:
    for line in reversed(lines):
        if pattern.search(line):
            return not OWN_CONNECTION.match(line)
        if ERROR_LINE.search(line):
            return False
    return False


def explain(lines: Iterable[str], meanings: Sequence[Meaning] = MEANINGS) -> Sign | None:
    telling = [line[:SEARCHED_CHARACTERS] for line in lines if not is_harmless(line)]
    for meaning in meanings:
        if meaning.given and not any(re.search(meaning.given, line) for line in telling):
            continue
        for line in reversed(telling):
            if re.search(meaning.pattern, line, re.IGNORECASE):
                return Sign(meaning, distinct([line, *last_error(telling)]))
    return None


def last_error(lines: Sequence[str]) -> list[str]:
    """Returns the last `Error:` or `what():` line, or else the end of the last traceback, if there is one."""
    return [line for line in lines if ERROR_LINE.search(line)][-1:] or _ends_of_tracebacks(lines)[-1:]


def _ends_of_tracebacks(lines: Sequence[str]) -> list[str]:
    """Finds errors with any name, such as `queue.Empty` and `subprocess.TimeoutExpired`."""
    ends, is_in_traceback = [], False
    for line in lines:
        text = RANK_MARK.sub("", line)
        if is_in_traceback and ANY_ERROR.match(text):
            ends.append(line)
        is_in_traceback = bool(TRACEBACKS_FRAME.match(text)) or (is_in_traceback and text.startswith(" "))
    return ends


def distinct(lines: Iterable[str]) -> list[str]:
    """Drops the lines that another line contains. torch repeats NCCL's warning inside its own error."""
    texts = list(dict.fromkeys(map(bare, lines)))
    return [text for text in texts if not any(text in other for other in texts if other != text)]


def quoting(message: str, lines: Iterable[str]) -> str:
    return "\n  ".join([message, *lines])
