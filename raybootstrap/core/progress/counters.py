"""Reads how far a job has got from the steps and epochs that it prints."""

from __future__ import annotations

import re

from raybootstrap.core.jobs.log_lines import COLOUR

SEARCHED_CHARACTERS = 300
# A longer name, such as max_iter or save_step, is most often a setting.
COUNTER = re.compile(
    r"(?i)(?<![a-z_])(?:(?:global|train|cur|current)_|num_(?=updates))?((?:step|iter|epoch|batch|update)s?)(?:ation)?"
    r"['\"]?[\s:=#\[]{1,12}(\d{1,12})\b(?!\.\d)"
)
# Hugging Face's Trainer prints only this where it has no bar.
PART_OF_AN_EPOCH = re.compile(r"'epoch': '?(\d{1,6}\.\d{1,18})")
# tqdm's count. Short bars are those of loading a model, which say nothing of the training.
BAR = re.compile(r"\b(\d{1,12})/(\d{3,12}) \[")


def read(text: str) -> dict[str, int]:
    text = COLOUR.sub("", text[:SEARCHED_CHARACTERS])
    counters = {name.lower(): int(count) for name, count in COUNTER.findall(text)}
    if epochs := PART_OF_AN_EPOCH.search(text):
        counters["microepoch"] = int(float(epochs[1]) * 1e6)
    return {**counters, **{f"of {total}": int(count) for count, total in BAR.findall(text)}}


def is_full_bar(name: str, count: int) -> bool:
    return name == f"of {count}"
