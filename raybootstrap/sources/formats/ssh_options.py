"""Finds the jump host in SSH options that another tool's file holds. Nothing in them is ever run."""

import re
import shlex

from raybootstrap.sources.mistakes import KeyPath, Mistakes

HARMLESS_FLAGS = ("-q", "-A", "-T", "-C", "-x")


def jump_of_options(options: str, where: KeyPath | int, mistakes: Mistakes) -> str | None:
    words = _split(options)
    for before, word in zip(["", *words], words, strict=False):
        if before == "-J" or (word.startswith("-J") and word[2:]):
            return word.removeprefix("-J")
        if found := re.fullmatch(r"(?:-o)? ?Proxy(Jump|Command)[= ](.*)", word, re.IGNORECASE):
            return found[2] if found[1].lower() == "jump" else jump_of_proxy(found[2].strip("\"'"), where, mistakes)
    return None


def jump_of_proxy(command: str, where: KeyPath | int, mistakes: Mistakes) -> str | None:
    """Reads `ssh -W %h:%p [-p PORT] [user@]bastion`."""
    program, *words = _split(command) or [""]
    flags: dict[str, str] = {}
    rest = []
    remaining = iter(words)
    for word in remaining:
        if word in ("-W", "-p", "-l", "-o"):
            flags[word] = next(remaining, "")
        elif word not in HARMLESS_FLAGS:
            rest.append(word)
    if program == "ssh" and "-W" in flags and len(rest) == 1:
        return (f"{flags['-l']}@" if "-l" in flags else "") + rest[0] + (f":{flags['-p']}" if "-p" in flags else "")
    text = "this ProxyCommand is more than a plain jump, and commands in a host list are never run"
    mistakes.add(where, text, "Move it to ~/.ssh/config, which is followed.")
    return None


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
