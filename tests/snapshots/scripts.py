"""What a training script does, in a `World`."""

import shutil

CUT = "PK\3\4"
STORAGE = {
    "local": {},
    "shared-home": {"shared": True},
    "shared-cwd": {"shared": True, "shares_cwd": True, "cwd": "/project"},
}


def train(job, seconds=300):
    job.train(6, step=1)
    job.train(seconds - 6, step=12)


def save(job, name, number, host="a", is_cut=False):
    job.write(host, name, CUT, closes=False)
    job.idle(1, runs=True, step=0.3)
    if not is_cut:
        job.write(host, name, number)


def keep_one_save(job, saves, name="out/checkpoint-{}00/{}.bin", first=1):
    """It deletes each save before it writes the next. The last is cut in its second file."""
    for n in range(first, saves + 1):
        train(job)
        shutil.rmtree(job.folder("a") / "out", ignore_errors=True)
        save(job, name.format(n, "model"), n)
        save(job, name.format(n, "optimizer"), n, is_cut=n == saves)


def saves_in(files):
    return [text for name, text in files.items() if name.startswith("out/")]


def links(job):
    return sorted(path.read_text() for path in job.folder("a").glob(".raybootstrap-copies-job/[!.]*"))
