"""What a file's name suggests. No name alone makes a save whole: it only says what evidence to ask for."""

from __future__ import annotations

import re
from typing import NamedTuple

LARGE_BYTES = 16 << 20
STATE = re.compile(
    r"\.(pt|pth|ckpt|safetensors|distcp|bin|pkl|pickle|npz|npy|msgpack|h5|keras|nemo|pdparams|gguf|tar)(\.|$)"
    r"|\.(zip|joblib|onnx|ubj|flax|eqx|pdopt)(\.|$)"
    r"|ckpt|checkpoint|shard|optim|state|weights",
    re.IGNORECASE,
)
SAVE_WORD = re.compile(
    r"ckpt|checkpoint|snapshot|model|weights|params|optim|state|shard|policy|agent|last|latest|best|distcp|safetensors"
)
# Results are often called shards or states too, and seldom this.
SURE_SAVE_WORD = re.compile(r"ckpt|checkpoint|snapshot|model|weights|params|optim|policy|agent|last|latest|best|distcp")
NEVER_STATE = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".py", ".md", ".png", ".jpg", ".svg", ".pdf", ".html")
NOTE_SUFFIXES = (".json", ".txt", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml")
LIST_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv", ".lst", ".list")
METRICS = re.compile(r"metric|std(out|err)|^history|^train(ing)?\.[ct]|(?<![a-z])(logs?|loss(es)?|stats)(?![a-z])")
DONE = re.compile(r"done|processed|completed|finished")
# An empty file of such a name tells a script to skip some work.
OF_FINISHED_WORK = re.compile(
    r"done|finish|complet|succe|ready|processed|prepared|trained|converted|downloaded|extracted|(?<![a-z])ok(?![a-z])"
)
OF_AN_END = re.compile(rf"result|final|summary|{OF_FINISHED_WORK.pattern}")
# Ends the name that Ray Tune gives to a trial's folder, but for its settings and its time.
TUNES_TRIAL = r"_([\da-f]{5}_\d{5}|[\da-f]{8}_\d+)_"
# Stands for such a folder in the names by which a trial is judged.
TUNES_STAND_IN = "\0tune"
# Ray Tune needs these to resume, and writes them whether or not a trial has saved.
TUNES_STATE = re.compile(
    r"(^|/)((experiment_|searcher-|search_gen_|basic-variant-)state-[^/]*|tuner\.pkl|trainable\.pkl)$"
)
TRACKERS_FOLDER = re.compile(r"(^|/)(wandb|mlruns|swanlog|\.neptune|\.aim)/")
LOG = re.compile(
    r"(^|/)(events\.out\.tfevents[^/]*|[^/]*\.(log|out|err|jsonl|csv|tsv|wandb)|([^/]*[._-])?logs?([._-][^/]*)?\.txt)$"
    rf"|{TRACKERS_FOLDER.pattern}"
    # Ray Tune copies these again and again, whether or not the trial has saved.
    rf"|({TUNES_TRIAL}[^/]*|{TUNES_STAND_IN})/((params|error)\.(pkl|json|txt)|result\.json)$"
)
WEIGHTS_SUFFIX = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|pth\.tar|keras|nemo|pdparams|flax|eqx)$")
# These formats hold other things too, so the name has to say it.
NAMED_WEIGHTS = re.compile(r"(model|weights|ckpt|checkpoint)[^/]*\.(h5|pkl|bin|msgpack|joblib)$")
# A folder like `tmp_run` is somebody's choice of name. `tmp-checkpoint-5` and `tmp_model.pt` are about to be renamed.
TEMPORARY = re.compile(
    r"(?<![^/])\.?te?mp[-_.](?=[^/]*(\d|$))"
    r"|[-_]te?mp$|(?<=\d)[-_]te?mp(?=/)"
    r"|\.(te?mp(\.\d+)?|part|partial|incomplete|orbax-checkpoint-tmp-?\d*)(?![^/])"
)
NUMBER = re.compile(r"([a-z]*)[-_=.]*?(\d+(?:\.\d+(?![\d.]*\.distcp))?)", re.IGNORECASE)
HASH = re.compile(r"(?<![a-z\d])([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{16,})(?![a-z\d])")
STEP_LABEL = re.compile(r"(steps?|epoch|iter|iteration|version)$")
# A number that is joined to one of these may be a step.
STEP_WORD = re.compile(r"(ckpt|checkpoint|snapshot|model|weights|state|save)$|^(e|ep|i|it|s|t|gen|round)$")
RANK_LABEL = re.compile(r"(rank|node|worker|proc|process|gpu|host)$")
PIECE_LABEL = re.compile(r"(shard|part|chunk|layer|expert|block|stage|slice|piece)$|^(of|tp|pp|mp|dp)$")
# `ep` counts experts beside one of these, and otherwise epochs. `dp0.1` is a rate of dropout.
PARALLELISM = re.compile(r"(?<![a-z])(tp|pp|mp|dp)[-_=]?(rank[-_=]?)?\d(?!\.\d)", re.IGNORECASE)
# Finds such a number in a pattern.
PIECE_NUMBER = re.compile(r"(rank|shard|part|chunk|layer|expert|of|node|worker|process)[-_=]?\*")
# Unlike `version_0` or `lr3_epoch90`, such a folder holds one save and not a whole run.
STEP_FOLDER = re.compile(r"(.*/)?(global_)?(step|epoch|iter|iteration|checkpoint|ckpt)[-_=]?\d+(?=/)")
# This may be a step or a run, like a Slurm job's id. Only a large number within it is taken for a step too.
BARE_STEP_FOLDER = re.compile(r"((^|/)|(save|model|snapshot|weights|state)[-_=]?)\d+/$")
LEAST_STEP_IN_A_STEP = 100
# A file with such a name is seldom all of a save.
PIECE = re.compile(r"model|optim|sched|shard|rank|rng|ema|actor|critic|generator|discrim|(?<![a-z])[gd](?![a-z])|\d")
# What a script may save beside a file that is named like a whole checkpoint.
COMPANION = re.compile(r"optim|(?<![a-z])opt(?![a-z])|sched|scaler|rng|ema|shard|rank|loader")
# The pattern of what an evaluation leaves: its predictions, or a model that is saved only when its score improves.
OF_AN_EVALUATION = re.compile(
    r"(?<![a-z])(preds?|predictions|logits|results|top)(?![a-z])"
    r"|(?<![a-z])(acc|accuracy|loss|score|reward|dice|m?iou|map|auc|psnr|wer|bleu)[-_=]?[#*]"
)
# What tells the slots apart that a script saves to in turn.
SLOT = re.compile(r"(?<![a-z])([abc]|even|odd|ping|pong)(?![a-z])", re.IGNORECASE)
# Weights & Biases gives the folder of each attempt a new id.
WANDB_RUN_ID = re.compile(r"(?<=run-\d{8}_\d{6})-[^/]+(?=/)")
# Ray Train refuses to resume unless each checkpoint beside this is there.
RAY_TRAINS_INDEX = "checkpoint_manager_snapshot.json"
SETTINGS = re.compile(
    r"config|cfg|args|param|setting|options|overrides|hydra|environ|command|(?<![a-z])git|run_?(info|id)"
)
POINTER = re.compile(r"la(te)?st(\.ckpt|\w*(\.txt)?)")


class Kind(NamedTuple):
    """`step-200/shard1.pt` has the pattern `step-#/shard*.pt`, and the steps ("200",)."""

    pattern: str
    steps: tuple[str, ...]
    # Whether the name says that its number is a step.
    is_labelled: bool


def kind_of(name: str, ranks: int, *, takes_most_steps: bool = False) -> Kind:
    """Tells the numbers that change from save to save from those that count the pieces of one save, or never change.

    `takes_most_steps`: no number is ruled out as a step for the place where it stands.
    """
    # Or each file that is named by a hash would have a pattern of its own, which never comes again.
    name = HASH.sub(lambda found: str(int(found[0].replace("-", ""), 16)), WANDB_RUN_ID.sub("", name))
    numbers = list(NUMBER.finditer(name))
    if has_a_rank := any(RANK_LABEL.search(number[1].lower()) for number in numbers):
        # The name says which number is the rank, so no other is one.
        ranks = 1
    labelled = [number for number in numbers if says_step(name, number)]
    steps = [number for number in numbers if number in labelled or not _says_piece(number, ranks)]
    if labelled:
        # Timestamps and scores share the step's part of the path.
        steps = [number for number in steps if _depth(number) in map(_depth, labelled)]
    if steps and not takes_most_steps:
        steps = steps if labelled or has_a_rank else _without_pieces_of_a_step(steps)
        steps = [number for number in steps if not _is_part_of_a_word(number, steps[-1])]
    pattern, end = "", 0
    for number in numbers:
        pattern += name[end : number.start(2)] + ("#" if number in steps else "*")
        end = number.end()
    return Kind(pattern + name[end:], tuple(number[2] for number in steps), bool(labelled))


def run_and_step(name: str) -> tuple[str, tuple[float, ...]]:
    """Returns the outermost step that it is named for, and before that a name for the run that counts those steps."""
    numbers = list(NUMBER.finditer(name))
    steps = [number for number in numbers if says_step(name, number) and number[1].lower() != "version"]
    if not steps:
        return "", ()
    steps = [number for number in steps if _depth(number) == _depth(steps[0])]
    folder = folder_name(name[: steps[0].start(2)])
    run = NUMBER.sub(lambda number: "*" if _says_piece(number, ranks=1) else number[0], folder)
    earlier = (number for number in numbers if _depth(number) == _depth(steps[0]) and number.start() < steps[0].start())
    labels = (number[2] for number in earlier if not _says_piece(number, ranks=1))
    return "/".join([run, *labels, steps[0][1].lower()]), tuple(float(number[2]) for number in steps)


def labelled_steps(name: str) -> tuple[str, ...]:
    return tuple(number[2] for number in NUMBER.finditer(name) if says_step(name, number))


def piece_numbers(name: str) -> tuple[str, ...]:
    """Lists the numbers that its name gives to a rank, a shard or the like."""
    return tuple(number[2] for number in NUMBER.finditer(name) if _says_piece(number, ranks=1))


def _without_pieces_of_a_step(numbers: list[re.Match[str]]) -> list[re.Match[str]]:
    """The first may be in the run's folder, so later ones count too. But `100/w5.pt` is a piece."""
    first = numbers[0]
    if not BARE_STEP_FOLDER.search(first.string[: first.string.find("/", first.end()) + 1]):
        return numbers
    depths = {_depth(number) for number in numbers if number is first or float(number[2]) >= LEAST_STEP_IN_A_STEP}
    return [number for number in numbers if _depth(number) in depths]


def _is_part_of_a_word(number: re.Match[str], step: re.Match[str]) -> bool:
    """Whether it is like the first number in `unet64_500.pt` or `ema_0.999_500.pt`."""
    if number is step or _depth(number) != _depth(step) or "." in step[2] or says_step(step.string, number):
        return False
    if _is_joined_to_a_word(step) and not says_step(step.string, step):
        return False
    return "." in number[2] or (_is_joined_to_a_word(number) and not STEP_WORD.search(number[1].lower()))


def _is_joined_to_a_word(number: re.Match[str]) -> bool:
    return bool(number[1]) and number.end(1) == number.start(2)


def _depth(number: re.Match[str]) -> int:
    return number.string.count("/", 0, number.start())


def says_step(name: str, number: re.Match[str]) -> bool:
    label = number[1].lower()
    is_folder = "/" in name[number.end() :]
    return bool(STEP_LABEL.search(label)) or (is_folder and label.endswith(("checkpoint", "ckpt")))


def _says_piece(number: re.Match[str], ranks: int) -> bool:
    label = number[1].lower()
    counts_saves = label in ("save", "snapshot") and number.string.startswith("/", number.end())
    could_be_rank = not counts_saves and ranks > 1 and number[2].isdigit() and int(number[2]) < ranks
    is_one_of = number.string.startswith(("-of-", "_of_"), number.end())
    is_an_expert = label == "ep" and PARALLELISM.search(number.string.split("/")[_depth(number)])
    return could_be_rank or is_one_of or bool(RANK_LABEL.search(label) or PIECE_LABEL.search(label) or is_an_expert)


def without_slot(pattern: str) -> str:
    return SLOT.sub("?", pattern)


def step_folder(name: str) -> str | None:
    found = STEP_FOLDER.match(name)
    return found[0] if found else None


def is_per_rank(pattern: str) -> bool:
    return bool(re.search(r"rank[-_=]?\*|\.distcp$", pattern))


def is_state(name: str, size: int = 0) -> bool:
    """Whether it looks like weights or an optimizer's state, and not like a note about them."""
    is_named_so = bool(STATE.search(base_name(name))) and not name.endswith(NEVER_STATE)
    return (size >= LARGE_BYTES or is_named_so) and not is_log(name)


def is_text(name: str, size: int = 0) -> bool:
    """Beside other weights, even `state.json` is only a note about them."""
    return size < LARGE_BYTES and name.endswith((".json", ".txt"))


def may_be_a_note(name: str, size: int) -> bool:
    """Whether it is of a format in which a script keeps its progress. A database can't be copied while it is in use."""
    return size < LARGE_BYTES and (name.endswith(NOTE_SUFFIXES) or "." not in base_name(name))


def is_named_as_save(name: str) -> bool:
    return bool(WEIGHTS_SUFFIX.search(name) or SAVE_WORD.search(name.lower()))


def is_checkpoint(name: str, size: int = 0) -> bool:
    return is_named_as_save(name) and is_state(name, size)


def is_best(name: str) -> bool:
    return "best" in base_name(name).lower()


def is_log(name: str) -> bool:
    return bool(LOG.search(name)) and not WEIGHTS_SUFFIX.search(name) and not NAMED_WEIGHTS.search(name)


def is_named_as_done(name: str) -> bool:
    return bool(DONE.search(base_name(name).lower()))


def is_named_as_an_end(name: str) -> bool:
    return bool(OF_AN_END.search(base_name(name).lower()))


def may_be_a_list(name: str) -> bool:
    """Whether a script might read it back, to skip the work that its lines name."""
    base = base_name(name).lower()
    if base.endswith(LIST_SUFFIXES):
        return is_named_as_done(base) or not METRICS.search(base)
    return base.endswith(".log") and is_named_as_done(base)


def is_cached(name: str) -> bool:
    return "/.cache/" in f"/{name}"


def is_temporary(name: str) -> bool:
    return bool(TEMPORARY.search(name))


def temporary_folder(name: str) -> str:
    """Returns the path of its outermost folder that looks temporary, with the slash, or nothing."""
    found = TEMPORARY.search(name)
    return name[: name.find("/", found.end()) + 1] if found else ""


def without_temporary_mark(name: str) -> str:
    return TEMPORARY.sub("", name)


def is_named_as_latest(name: str) -> bool:
    """Whether it is like `last.ckpt` or `checkpoint_latest.pth`, from which alone many scripts resume."""
    return bool(re.match(r"((ckpt|checkpoint|snapshot|last|latest)[-_]?)+\.", base_name(name)))


def is_pointer(name: str) -> bool:
    """Whether a link or a small text of this name, like `latest`, may say which save to resume from."""
    return bool(POINTER.fullmatch(base_name(name)))


def is_named_as_whole_save(name: str) -> bool:
    return is_named_as_latest(name) and could_be_whole_save(name)


def is_numbered_as_whole_save(name: str) -> bool:
    """Whether it is like `ckpt_2.pt` or `slot2/net.pt`, whose number does not count pieces."""
    return bool(re.search(r"(ckpt|checkpoint|snapshot|slot|save|last|latest)[-_=.]?\d+(?!.*\d)", name.lower()))


def could_be_whole_save(name: str) -> bool:
    return not PIECE.search(base_name(name).lower()) and not re.search(r"\d", name)


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def folder_name(name: str) -> str:
    return name.rpartition("/")[0]
