"""A job that needs no torch. Its ranks write down when they ran in the shared folder."""

import itertools

from tests.bed.site import eventually

SCRIPT = """
    import os, pathlib, sys, time
    env, shared = os.environ, pathlib.Path("/opt/shared")
    job, attempt, host = env["RAYBOOTSTRAP_JOB"], env["RAYBOOTSTRAP_ATTEMPT"], env["RAYBOOTSTRAP_HOST"]
    print("attempt", attempt, "has", env.get("SECRET"))
    with open(shared / f"{job}.steps.{attempt}.{env.get('NODE_RANK', 0)}", "w", buffering=1) as steps:
        while not (shared / f"{job}.end").exists():
            order = shared / f"{job}.{attempt}.{host}"
            if order.exists():
                exec(order.read_text())
            print(host, time.time(), file=steps)
            time.sleep(0.2)
"""


def spans(site, job):
    """By attempt and rank: the host, and its first and last step."""
    found = {}
    for file in site.shared.glob(f"{job}.steps.*"):
        if rows := [line.split() for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]:
            attempt, rank = map(int, file.name.split(".")[-2:])
            found.setdefault(attempt, {})[rank] = rows[0][0], float(rows[0][1]), float(rows[-1][1])
    return found


def await_attempt(site, job, after, ranks):
    """Returns the number of the first later attempt whose ranks all run, and their hosts."""

    def running():
        return [
            (number, own) for number, own in sorted(spans(site, job).items()) if number > after and len(own) == ranks
        ]

    number, own = eventually(running, 300)[0]
    return number, [own[rank][0] for rank in range(ranks)]


def make(site, job, attempt, host, source):
    """Has that host's rank run a line of Python."""
    (draft := site.shared / "draft").write_text(source)
    draft.replace(site.shared / f"{job}.{attempt}.{host}")


def assert_no_overlap(site, job):
    ordered = [own.values() for _, own in sorted(spans(site, job).items())]
    for earlier, later in itertools.pairwise(ordered):
        assert max(last for _, _, last in earlier) < min(first for _, first, _ in later)
