"""A plain list, or an MPI or DeepSpeed hostfile. Slots are not kept, since GPUs are detected."""

import re
from typing import Any

from raybootstrap.sources.mistakes import Mistakes

BLOCK_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)", re.DOTALL)
LINE_COMMENT = re.compile(r"#.*|(?<!:)//.*|^\s*;.*")
SLOT_KEYS = ("slots", "slot", "cpu", "count", "max_slots", "max-slots")
SSH_KEYS = {"username": "user", "user_name": "user", "user-name": "user", "port": "port"}


def read(text: str, mistakes: Mistakes) -> dict[str, Any]:
    entries, excluded = [], set()
    text = BLOCK_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), re.sub(r"#.*", "", text))
    for number, line in enumerate(text.split("\n"), 1):
        words = re.sub(r" ?([=,]) ?", r"\1", " ".join(LINE_COMMENT.sub("", line).split())).split()
        if words and words[0].startswith("^"):
            excluded.add(words[0][1:])
        elif words and words[0].strip(","):
            entries.append((number, {"host": words[0].strip("\"'"), **_settings(words, number, mistakes)}))
            mistakes.limit_hosts(len(entries), number)
    return mistakes.listed([(number, entry) for number, entry in entries if entry["host"] not in excluded])


def _settings(words: list[str], number: int, mistakes: Mistakes) -> dict[str, str]:
    settings, has_slots = {}, False
    for word in words[1:]:
        key, equals, value = word.partition("=")
        if equals and key.lower() in SSH_KEYS:
            settings[SSH_KEYS[key.lower()]] = value
        elif equals and key.lower() in SLOT_KEYS:
            has_slots = True
            if not value.rstrip(",").isdigit():
                mistakes.add(number, f"{word!r} is not a count", "Write it like slots=8.")
        # DeepSpeed passes over whatever follows the slots.
        elif not has_slots:
            remedy = "Put one host on each line, with slots=N, username=U or port=P after it, and # before a remark."
            mistakes.add(number, f"{word[:60]!r} after {words[0][:60]!r} is not understood", remedy)
            break
    return settings
