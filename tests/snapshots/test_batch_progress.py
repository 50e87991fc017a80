"""Jobs that compute a result, write it at once, and then note that it is done."""

import pytest


def batch(job, pace, count, write):
    for n in range(1, count + 1):
        job.idle(pace, runs=True, step=pace / 2)
        write(n)
    job.idle(1, runs=True, step=0.5)


@pytest.mark.parametrize("form", ["out/emb_{}.npy", "out/batch_{}.pt"])
@pytest.mark.parametrize("pace", [4, 6, 8])
def test_results_with_a_progress_file(job, form, pace):
    batch(job, pace, 100, lambda n: (job.write("a", form.format(n), n), job.write("a", "out/progress.json", n)))
    warnings = job.guard.warnings
    files = job.restart("ab")[0]
    assert len(files) > 80, (len(files), warnings)


@pytest.mark.parametrize("pace", [2, 8])
def test_results_in_the_folder_of_the_evaluated_checkpoint(job, pace):
    batch(job, pace, 100, lambda n: job.write("a", f"out/checkpoint-500/pred_{n}.pkl", n))
    warnings = job.guard.warnings
    files = job.restart("ab")[0]
    assert len(files) > 80, (len(files), warnings)


@pytest.mark.parametrize(("ranks", "lost"), [("ab", ""), ("ac", "b")])
def test_rank_0_lists_the_results_of_another_host(job, ranks, lost):
    def write(n):
        job.write("ab"[n % 2], f"out/part-{n:05}.parquet", n)
        job.write("a", "out/done.txt", f"out/part-{n:05}.parquet\n", appends=True)

    batch(job, 5, 29, write)
    hosts = job.restart(ranks, lost=lost)
    assert set(hosts[0]["out/done.txt"].split()) - set().union(*hosts) == set()


@pytest.mark.parametrize(
    ("result", "line"), [("out/{w}_emb.npy", "{w}.wav\n"), ("out/part-{n:05}.parquet", "{w}-a\n{w}-b\n")]
)
def test_a_list_names_the_inputs(job, result, line):
    items = []

    def write(n):
        parts = {"n": n, "w": "bcdfghjklm"[n // 10] + "bcdfghjklm"[n % 10] + "x"}
        items.append((result.format(**parts), line.format(**parts)))
        job.write("a", items[-1][0], n)
        job.write("a", "out/done.txt", items[-1][1], appends=True)

    batch(job, 2, 44, write)
    job.idle(0.5, runs=True, step=0.5)
    files = job.restart("ab")[0]
    assert [name for name, entry in items if entry in files["out/done.txt"] and name not in files] == []


def test_a_jobs_main_output_loses_at_most_a_minute_beside_a_few_early_files(job):
    job.write("a", "out/answers.jsonl", "0\n", appends=True)
    batch(job, 20, 4, lambda n: job.write("a", f"out/index_{n}.npy", n))
    batch(job, 20, 30, lambda n: job.write("a", "out/answers.jsonl", f"{n}\n", appends=True))
    assert job.restart("ac", lost="b")[0]["out/answers.jsonl"].count("\n") >= 28
