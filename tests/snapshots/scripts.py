"""What a training script does, in a `World`."""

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
