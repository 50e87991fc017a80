"""Reads shell text far enough to tell its commands from its comments, quotes and here-documents."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple, Sequence

TOKEN = re.compile(
    r"""(?P<blank>[^\S\n]+|\\\n)|(?P<comment>\#[^\n]*)|(?P<operator>&&|\|[|&]?|;|&(?!>)|[\n()])
    |(?P<word>(?:\\[^\n]|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|[$<>=]\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}
    |[<>]&|&>|(?!\\\n)[^\s;&|()])+)""",
    re.VERBOSE | re.DOTALL,
)
HERE_DOCUMENT = re.compile(r"""\w*<<-?\s*['"\\]?([A-Za-z_]\w*)""")
ASSIGNMENT = re.compile(r"\w+\+?=")
SHELLS = ("sh", "bash", "zsh")
OPENERS, CLOSERS = ("if", "while", "until", "for", "case", "{"), ("fi", "done", "esac", "}")
KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time", *CLOSERS)
# What stands around a script's real work.
HOUSEKEEPING = re.compile(
    r"echo|printf|date|tee|cat|grep|sed|awk|ts|tail|head|cp|mv|rm|ls|touch|mkdir|tar|rsync|sleep|wait|exit|true|cd"
    r"|export|set|for|case|test|\[\[?"
)


class Command(NamedTuple):
    # As written, from the program's name on. Empty if it only sets variables.
    words: list[str]
    line: int
    # Where in the text it ends.
    end: int
    # False under a condition, in a loop or in a function.
    surely_runs: bool


def commands(script: str) -> Iterator[Command]:
    words: list[str] = []
    start = end = depth = 0
    line, counted, follows_condition, is_begun = 1, 0, False, False
    for token in _tokens(script + "\n"):
        text = token[0]
        if token.lastgroup == "word":
            if not words:
                depth = max(0, depth + (text in OPENERS) - (text in CLOSERS))
                if text in KEYWORDS:
                    continue
                start = token.start()
            if words or not ASSIGNMENT.match(text):
                words.append(text)
            end, is_begun = token.end(), True
        elif token.lastgroup == "operator":
            if is_begun:
                line, counted = line + script.count("\n", counted, start), start
                yield Command(words, line, end, not depth and not follows_condition)
            follows_condition = text in ("&&", "||") or (follows_condition and not is_begun)
            words, is_begun = [], False


def without_comments(script: str) -> str:
    """A comment among the lines of one command goes with its line, where a shell would end the command."""
    for comment in reversed([token for token in _tokens(script) if token.lastgroup == "comment"]):
        before = script[: comment.start()].rstrip(" \t")
        script = before + script[comment.end() + (not before or before.endswith("\n")) :]
    return script


def operand_of_shell(command: Sequence[str]) -> tuple[int, bool] | None:
    """Returns the place of the word that a shell is to run, and whether that is text, as after -c, or a file."""
    if not command or command[0].rpartition("/")[2] not in SHELLS:
        return None
    is_text = False
    for place, word in enumerate(command[1:], 1):
        if word.startswith(("-", "+")):
            is_text = is_text or bool(re.fullmatch(r"-\w*c\w*", word))
        elif not re.fullmatch(r"[-+]\w*[oO]", command[place - 1]):
            return place, is_text
    return None


def with_arguments(command: Sequence[str], args: Sequence[str]) -> list[str]:
    """Adds arguments. In a shell's text that does not use them itself, they go to the last command that does work."""
    place, is_text = operand_of_shell(command) or (0, False)
    if not args or not is_text:
        return [*command, *args]
    script = command[place]
    listed = [one for one in commands(script) if one.words]
    if listed and not re.search(r"\$\{?[@*]", without_comments(script)):
        end = ([one for one in listed if not HOUSEKEEPING.fullmatch(one.words[0])] or listed)[-1].end
        # Those that it has already are for its own $1 and $2.
        skipped = len(command[place + 2 :])
        added = f'"${{@:{skipped + 1}}}"' if skipped else '"$@"'
        script = f"{script[:end]} {added}{script[end:]}"
    return [*command[:place], script, *(command[place + 1 :] or command[:1]), *args]


def _tokens(script: str) -> Iterator[re.Match[str]]:
    place, last_lines = 0, []
    while token := TOKEN.match(script, place):
        yield token
        place = token.end()
        if token.lastgroup == "word" and (here := HERE_DOCUMENT.match(script, token.start())):
            last_lines.append(re.compile(rf"^\s*{here[1]}$", re.MULTILINE))
        while token[0] == "\n" and last_lines:
            found = last_lines.pop(0).search(script, place)
            place = found.end() if found else place
