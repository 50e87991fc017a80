"""Settings and hidden files, which may be the user's, a tool's or part of a save."""

import re

import pytest

from raybootstrap.onhost.checkpoints import elsewhere, scanning
from raybootstrap.onhost.checkpoints.folder import protected_by


@pytest.fixture
def in_cwd(make_world):
    world = make_world(cwd="/project")
    world.write("a", "configs/base.yaml", "as it was")
    world.write("a", "out/given.yaml", "as it was")
    world.start("ab")
    return world


def save(job, files, steps=(100, 200, 300, 400), **how):
    for step in steps:
        for name in files:
            job.write("a", name.format(step), step, **how)
        job.train(120, step=1)


@pytest.mark.parametrize(
    ("note", "weights"),
    [
        ("out/meta.yaml", "out/model.pt"),
        ("out/meta.toml", "out/actor/model.pt"),
        ("out/given.yaml", "out/model.pt"),
        ("state.yaml", "out/model.pt"),
        ("meta.yaml", "model.pt"),
        ("configs/base.yaml", "out/model.pt"),
        ("schedule.py", "model.pt"),
        (".step", "model.pt"),
        (".runs/1/step.json", ".runs/1/net.npz"),
    ],
)
@pytest.mark.parametrize("cuts_weights", [False, True])
def test_settings_in_a_save_go_back_with_its_weights(in_cwd, note, weights, cuts_weights):
    save(in_cwd, [note, weights])
    in_cwd.write("a", note, 500)
    if cuts_weights:
        in_cwd.write("a", weights, "5", closes=False)
    in_cwd.idle(0.1)
    for files in in_cwd.restart("ab"):
        assert (files[note], files[weights]) == ("400", "400")


@pytest.mark.parametrize("note", ["meta.yaml", "configs/base.yaml", ".step"])
@pytest.mark.parametrize(
    ("by", "saves", "has_company"), [("shell", 1, False), ("shell", 2, True), ("compiled", 2, False)]
)
def test_settings_that_no_python_writes_go_back_too(in_cwd, note, by, saves, has_company):
    for step in range(saves):
        in_cwd.write("a", note, step, by=by)
        if has_company:
            in_cwd.write("a", "../editor.log", "x" * 100, by="user")
        in_cwd.write("a", "out/model.pt", step)
        in_cwd.train(120, step=1)
    in_cwd.write("a", note, "cut", by=by)
    for files in in_cwd.restart("ab"):
        assert files[note] == files["out/model.pt"] == str(saves - 1)


def test_an_edit_in_the_middle_of_each_save_stays_the_users(in_cwd):
    for step in range(4):
        in_cwd.write("a", "configs/base.yaml", step, by="user")
        in_cwd.write("a", "out/model.pt", step)
        in_cwd.train(20, step=1)
    in_cwd.write("a", "configs/base.yaml", "latest", by="user")
    on_a, on_b = in_cwd.restart("ab")
    assert on_a["configs/base.yaml"] == "latest" and on_b == {"out/model.pt": "3"}


@pytest.mark.parametrize("note", ["save/CKPT+{}/CKPT.yaml", "checkpoint-{}/modeling.py", ".out/{}/meta"])
@pytest.mark.parametrize("by", ["compiled", "python"])
def test_a_spare_gets_all_of_a_saves_folder(in_cwd, note, by):
    save(in_cwd, [note.rpartition("/")[0] + "/model.ckpt", note], by=by)
    assert in_cwd.restart("cb", lost="a")[0][note.format(400)] == "400"


def test_settings_that_a_spare_was_given_go_back_there_too(in_cwd):
    save(in_cwd, ["meta.yaml", "model.pt"])
    in_cwd.restart("cb", lost="a")
    in_cwd.train(120, step=1)
    assert in_cwd.restart("db", lost="c") == [{"meta.yaml": "400", "model.pt": "400"}] * 2


def test_settings_from_the_start_of_a_run_hold_back_no_later_save(in_cwd):
    in_cwd.write("a", "logs/version_0/hparams.yaml", "lr: 1")
    in_cwd.train(120, step=1)
    save(in_cwd, ["logs/version_0/checkpoints/last.ckpt"], steps=(100, 200))
    assert in_cwd.restart("cb", lost="a")[0] == {
        "logs/version_0/hparams.yaml": "lr: 1",
        "logs/version_0/checkpoints/last.ckpt": "200",
    }


def test_settings_stay_part_of_a_save_that_deletes_its_old_weights_first(in_cwd):
    for step in range(100, 900, 100):
        in_cwd.write("a", "out/meta.yaml", step)
        in_cwd.idle(1)
        (in_cwd.folder("a") / "out/model.pt").unlink(missing_ok=True)
        in_cwd.idle(1)
        save(in_cwd, ["out/model.pt"], steps=[step])
    assert in_cwd.restart("cb", lost="a")[0] == {"out/meta.yaml": "800", "out/model.pt": "800"}


def test_settings_of_a_host_without_weights_go_back_too(in_cwd):
    for step in (100, 200):
        in_cwd.write("b", "out/rank1.yaml", step)
        save(in_cwd, ["out/model.pt"], steps=[step])
    in_cwd.write("b", "out/rank1.yaml", 300)
    in_cwd.write("a", "out/model.pt", "3", closes=False)
    in_cwd.idle(0.1)
    assert in_cwd.restart("ab")[1] == {"out/rank1.yaml": "200", "out/model.pt": "200"}


def test_settings_that_the_user_edits_between_attempts_stay_and_cost_no_snapshot(in_cwd):
    in_cwd.write("a", "out/config.yaml", "as the job wrote it")
    save(in_cwd, ["out/model.pt", "out/optim.pt"])
    in_cwd.write("a", "out/model.pt", 500)
    in_cwd.idle(0.1)
    in_cwd.fail()
    in_cwd.now += 600
    in_cwd.write("a", "out/config.yaml", "edited", by="user")
    files = in_cwd.start("ab")[0]
    assert [files[f"out/{name}"] for name in ("config.yaml", "model.pt", "optim.pt")] == ["edited", "400", "400"]


@pytest.mark.parametrize("weights", ["out/model.pt", "model.pt"])
def test_what_the_user_edits_meanwhile_is_left_alone(in_cwd, weights):
    edited = ["configs/base.yaml", "configs/callbacks/checkpoint.yaml", "next.yaml", "train.py", ".env"]
    edited += ["experiments/new.yaml", ".idea/workspace.xml", ".cache/editor/state.json", ".local/state/history"]
    edited += [".model.py.swp", ".optim.py.swo", ".#model.py"]
    for text in ("first", "second"):
        save(in_cwd, [weights])
        for name in edited:
            in_cwd.write("a", name, text, by="user")
    on_a, on_b = in_cwd.restart("ab")
    assert on_a == {weights: "400", "out/given.yaml": "as it was", **dict.fromkeys(edited, "second")}
    assert on_b == {weights: "400"}


@pytest.mark.parametrize("name", [".cache/run/model.pt", ".cache/a/b/net.pt", ".checkpoints/ckpt.pt", ".runs/model.pt"])
@pytest.mark.parametrize("cwd", [None, "/project"])
def test_a_save_in_a_hidden_folder_is_protected(make_world, name, cwd):
    job = make_world(cwd=cwd)
    job.start("ab")
    for of_a_tool in (".cache/huggingface/model.ckpt", ".netrc", ".ssh/known_hosts"):
        job.write("a", of_a_tool, "downloaded")
    save(job, [name], by="compiled")
    assert job.restart("cb", lost="a") == [{name: "400"}] * 2


@pytest.mark.parametrize("data", [".cache/streaming/shard.{}.mds", "data/{:06}.tar.gz", ".cache/clip/feature_{}.pt"])
@pytest.mark.parametrize(("cwd", "seconds"), [(None, 1), ("/project", 1), (None, 15)])
def test_data_that_never_stops_coming_holds_up_no_snapshot(make_world, data, cwd, seconds):
    job = make_world(cwd=cwd)
    job.start("ab")
    for step in range(1, 211):
        job.write("a", data.format(step), "data")
        if step % 50 == 0:
            job.write("a", "out/model.pt", step)
        job.train(seconds, step=seconds / 2)
    assert [files["out/model.pt"] for files in job.restart("cb", lost="a")] == ["200"] * 2


def test_saves_that_are_named_like_data_are_still_saves(job):
    save(job, ["out/best.pt", "out/train_{:06}.tar"], steps=(100, 200))
    save(job, ["out/train_{:06}.tar"], steps=range(300, 900, 100))
    assert "out/train_000800.tar" in job.restart("cb", lost="a")[1]


def test_quick_saves_in_a_cache_are_not_taken_for_data(make_world):
    job = make_world()
    job.start("ab")
    for step in range(10, 20):
        job.write("a", f".cache/run/net_{step}.pt", step)
        job.write("a", ".cache/run/optim.pt", step)
        job.train(5, step=0.5)
    for files in job.restart("cb", lost="a"):
        assert (files[".cache/run/net_19.pt"], files[".cache/run/optim.pt"]) == ("19", "19")


def test_all_of_a_cache_that_is_named_with_checkpoints_is_protected(make_world):
    job = make_world(checkpoints=".cache/run")
    job.start("ab")
    save(job, [".cache/run/model.pt"])
    assert job.restart("cb", lost="a") == [{".cache/run/model.pt": "400"}] * 2


@pytest.fixture
def find_elsewhere(monkeypatch):
    # The test's own folder may lie in /dev/shm.
    monkeypatch.setattr(elsewhere, "NO_CHECKPOINTS", re.compile(elsewhere.NO_CHECKPOINTS.pattern.replace("dev|", "")))

    def find(job, *mentioned):
        return list(
            job.call("a", elsewhere.find, protected=protected_by(job.spec), mentioned=mentioned, since_seconds=1e10)
        )

    return find


def test_weights_in_a_hidden_folder_too_full_to_watch_are_found_for_the_warning(
    make_world, monkeypatch, find_elsewhere
):
    monkeypatch.setattr(scanning, "MOST_HIDDEN_FILES", 2)
    job = make_world(cwd="/project")
    for name in (".runs/1.txt", ".runs/2.txt", ".runs/3.txt", ".few/1.txt"):
        job.write("a", name, "from before")
    job.start("ab")
    for name in (".runs/ckpt.pt", ".few/model.pt", "out/model.pt", ".venv/lib/site-packages/_virtualenv.pth"):
        job.write("a", name, 1, by="compiled")
    assert find_elsewhere(job) == [str(job.folder("a") / ".runs/ckpt.pt")]


@pytest.mark.parametrize("names", [("model.pt", "model.pt"), ("model_step100.pt", "model_step200.pt")])
def test_weights_in_an_outer_cache_count_once_they_are_saved_again(job, find_elsewhere, names):
    outside = job.job_dir("a") / ".cache/run"
    for piece in (1, 2):
        job.write("a", f"../.cache/run/model-0000{piece}-of-00002.safetensors", "downloaded")
    job.write("a", f"../.cache/run/{names[0]}", 1)
    assert find_elsewhere(job, str(outside)) == []
    job.write("a", f"../.cache/run/{names[1]}", 2)
    assert find_elsewhere(job, str(outside)) == [str(outside / names[1])]


@pytest.mark.parametrize("download", [".cache/whisper/base.pt", ".keras/datasets/mnist.npz"])
def test_a_download_does_not_pass_for_the_jobs_work(in_cwd, find_elsewhere, monkeypatch, download):
    scratch = in_cwd.job_dir("a") / "scratch"
    scratch.mkdir()
    (in_cwd.folder("a") / "results").symlink_to(scratch)
    # These hosts are folders of one disk, and real ones are not.
    call = in_cwd.call
    monkeypatch.setattr(in_cwd, "call", lambda host, op, **rest: [] if op is elsewhere.sees else call(host, op, **rest))
    in_cwd.write("a", download, "pretrained")
    for step in range(3):
        (scratch / "model.pt").write_text(str(step))
        in_cwd.train(130, step=1)
        in_cwd.guard.search_step()
    assert f"it writes {scratch}/model.pt" in in_cwd.guard.warnings[0]


def test_data_in_an_outer_cache_never_counts(job, find_elsewhere):
    for text in (1, 2):
        job.write("a", "../cache/tokens.pt", text)
        assert find_elsewhere(job, str(job.job_dir("a") / "cache")) == []


@pytest.mark.parametrize("name", [".runs/model.pt", ".cache/runs/step-{}/model.pt"])
def test_a_save_in_a_crowded_hidden_folder_is_protected(make_world, monkeypatch, name):
    monkeypatch.setattr(scanning, "MOST_HIDDEN_FILES", 0)
    job = make_world(cwd="/project")
    theirs = f"{name.rpartition('runs/')[0]}runs/of-an-editor.bin"
    job.write("a", theirs, "")
    job.start("ab")
    job.write("a", theirs, "changed", by="user")
    save(job, [name], steps=[100])
    job.write("a", name.format(200), "cut", closes=False)
    job.idle(0.5)
    assert job.restart("ab") == [{name.format(100): "100", theirs: "changed"}, {name.format(100): "100"}]


def test_a_spare_watches_the_folder_of_the_saves_however_full_it_is(make_world, monkeypatch):
    monkeypatch.setattr(scanning, "MOST_HIDDEN_FILES", 0)
    job = make_world(cwd="/project")
    job.write("c", ".runs/old/model.pt", "earlier run")
    job.start("ab")
    save(job, [".runs/new/model.pt"], steps=(100, 200))
    job.restart("cb", lost="a")
    job.write("c", ".runs/new/model.pt", 300)
    job.train(120, step=1)
    newest = {".runs/new/model.pt": "300"}
    assert job.restart("cb") == [{**newest, ".runs/old/model.pt": "earlier run"}, newest]


def test_a_cwd_that_the_job_itself_fills_stays_protected(in_cwd, monkeypatch):
    monkeypatch.setattr(scanning, "MOST_BORROWED_FILES", 10)
    for number in range(20):
        in_cwd.write("a", f".cache/features/{number % 3}/{number}.npy", number)
    in_cwd.train(120, step=1)
    save(in_cwd, ["out/model.pt"])
    assert in_cwd.restart("ab")[0]["out/model.pt"] == "400"


def test_an_edit_between_attempts_becomes_part_of_the_snapshot(in_cwd):
    in_cwd.write("a", "out/config.yaml", "batch: 64")
    save(in_cwd, ["out/model.pt"])
    in_cwd.fail()
    in_cwd.now += 600
    in_cwd.write("a", "out/config.yaml", "batch: 32", by="user")
    edited = {"out/config.yaml": "batch: 32", "out/model.pt": "400"}
    assert in_cwd.start("ab")[1] == edited
    for hosts, lost in (("ab", ""), ("cb", "a")):
        in_cwd.train(200, step=1)
        assert all(files.items() >= edited.items() for files in in_cwd.restart(hosts, lost=lost))


def test_an_edit_on_a_host_that_the_job_has_left_replaces_no_later_save(in_cwd):
    save(in_cwd, ["meta.yaml", "model.pt"])
    in_cwd.fail()
    in_cwd.now += 600
    in_cwd.write("a", "meta.yaml", "edited", by="user")
    assert in_cwd.start("cb")[0]["meta.yaml"] == "edited"
    for name in ("meta.yaml", "model.pt"):
        in_cwd.write("c", name, 500)
    in_cwd.train(120, step=1)
    assert in_cwd.restart("cb") == [{"meta.yaml": "500", "model.pt": "500"}] * 2


def test_an_edit_of_a_file_that_a_spare_was_given_stays(in_cwd):
    files = ["checkpoint-{}/model.pt", "checkpoint-{}/config.json"]
    save(in_cwd, files)
    in_cwd.restart("cb", lost="a")
    for step in (500, 600):
        for name in files:
            in_cwd.write("c", name.format(step), step)
        in_cwd.train(120, step=1)
    in_cwd.fail()
    in_cwd.now += 600
    in_cwd.write("c", "checkpoint-400/config.json", "edited", by="user")
    in_cwd.start("cb")
    assert in_cwd.read("c")["checkpoint-400/config.json"] == "edited"


@pytest.mark.parametrize("data", ["buffer/data-00000-of-00001.arrow", ".cache/buffer/train-00000.tfrecord"])
def test_a_dataset_in_a_save_goes_back_with_it(job, data):
    save(job, [data, "model.pt"])
    job.write("a", data, 500)
    job.write("a", "model.pt", "5", closes=False)
    job.idle(0.1)
    assert job.restart("ac") == [{data: "400", "model.pt": "400"}] * 2
