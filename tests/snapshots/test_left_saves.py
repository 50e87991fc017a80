"""Whether the saves are whole that a job left which could not restart, for `resubmit --in-place`."""

import pytest

from raybootstrap.onhost.controller.ports import Unresumable
from tests.snapshots.histories import DEEPSPEED, PAIR, saves, succeed
from tests.snapshots.test_taking_over import run_unprotected, write_saves

CUT = "PK\3\4"


def write_on(job, layout, *numbers, gap=400):
    for number in numbers:
        job.now += gap
        for host, name in layout:
            job.write(host, name.format(number), number)


def is_refused(job):
    try:
        job.start("ab")
    except Unresumable:
        return True
    return False


@pytest.mark.parametrize("shards", [("3", "2"), ("half", "")], ids=["one-rank-saved", "both-cut"])
def test_dcp_cut_over_one_folder_is_not_taken_over(cluster, shards):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    layout = [("a", "ckpt/__0_0.distcp"), ("b", "ckpt/__1_0.distcp"), ("a", "ckpt/.metadata")]
    write_on(job, layout, 1, 2)
    job.now += 400
    [job.write(*place, text) for place, text in zip(layout, shards, strict=False) if text != "2"]
    resubmit()
    assert is_refused(job), (job.read("b"), job.log)


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [("shard.pt", "shard.pt", 400), ("model_0.pt", "model_1.pt", 400), ("rank0.pt", "rank1.pt", 100)],
)
def test_ranks_at_different_steps_are_not_taken_over(cluster, first, second, gap):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    layout = [("a", f"out/{first}"), ("b", f"out/{second}")]
    write_on(job, layout, 1, 2, gap=gap), write_on(job, layout[:1], 3, gap=gap), resubmit()
    assert is_refused(job), (job.read("a"), job.read("b"))


@pytest.mark.parametrize(
    "names",
    [("out/model.pt", "out/opt.pt"), ("out/generator.pt", "out/discriminator.pt"), ("out/model_{}00.pt", PAIR[1])],
    ids=str,
)
def test_a_pair_of_two_steps_is_not_taken_over(cluster, names):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, names, 1, 2), write_saves(job, names[:1], 3), resubmit()
    assert is_refused(job) or "3" not in job.read("b").values(), job.read("b")


@pytest.mark.parametrize("name", ["{}/checkpoint-{{}}00/model.bin", "{}/epoch_{{}}.pt"])
def test_a_cut_save_does_not_take_a_finished_stages_last_save_along(cluster, name):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, [name.format("sft")], 1, 2, 3), write_saves(job, [name.format("dpo")], 1, 2)
    job.now += 400
    job.write("a", name.format("dpo").format(3), CUT), resubmit(), job.start("ab")
    assert list(job.set_aside("a")) == [name.format("dpo").format(3)]


@pytest.mark.parametrize(
    "names",
    [
        ["ckpt/encoder.pt", "ckpt/predictor.pt", "ckpt/optimizer.pt"],
        ["ckpt/score_model_{}00.pt"],
        ["ckpt/model.pt", "ckpt/batch_sampler.pt", "ckpt/feature_scaler.pkl", "ckpt/output_layer.pt"],
        ["ckpt/feature_extractor.pth", "ckpt/classifier.pth"],
        ["runs/3f2a9c1b/model.pt", "runs/3f2a9c1b/progress.json"],
    ],
    ids=str,
)
def test_every_host_gets_all_of_the_last_save_after_a_success(cluster, names):
    job = cluster("abc")
    job.start("ab"), saves(job, 2, 3, 4, names=names), succeed(job), job.start("ab")
    assert job.read("b") == {name.format(4): "4" for name in names}


def test_a_save_whose_predictor_is_cut_is_set_aside_whole(cluster):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    names = ["ckpt/step{}00/encoder.pt", "ckpt/step{}00/predictor.pt"]
    write_saves(job, names, 1, 2, 3), job.write("a", names[1].format(3), CUT), resubmit()
    assert names[0].format(3) not in job.start("ab")


@pytest.mark.parametrize(
    "names", [["out/state_{}00.msgpack"], ["out/step_{}00/model.bin", "out/step_{}00/optimizer.bin"]], ids=str
)
def test_a_save_with_empty_weights_is_not_taken_over(cluster, names):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, names, 1, 2, 3), job.write("a", names[-1].format(3), ""), resubmit(), job.start("ab")
    assert job.read("b") == {name.format(2): "2" for name in names}


def test_a_save_without_the_json_that_all_earlier_ones_had_is_not_taken_over(cluster):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    names = ["out/step_{}00/model.pt", "out/step_{}00/meta.json"]
    write_saves(job, names, 1, 2, 3), write_saves(job, names[:1], 4), resubmit(), job.start("ab")
    assert job.read("b") == {name.format(3): "3" for name in names}


def test_every_host_gets_the_save_that_latest_names(cluster):
    """The job died after the shards of step 300, before it moved `latest`."""
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    layout = [("ab"[rank], name) for rank, name in DEEPSPEED]
    write_on(job, layout, 1, 2), job.write("a", "out/latest", "global_step200"), write_on(job, layout, 3)
    resubmit(), job.start("ab")
    files = job.read("b")
    assert f"out/{files['out/latest']}/mp_rank_00_model_states.pt" in files


def test_a_cut_best_model_that_is_the_only_save_fails_the_job(cluster):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, ["out/best_model.pt"], 1, 2), job.write("a", "out/best_model.pt", CUT), resubmit()
    assert is_refused(job), (job.read("a"), job.log)


@pytest.mark.parametrize("draft", ["out/ckpt.pt.tmp", "out.tmp/ckpt.pt", "out/best/model.bin"])
def test_a_cut_draft_or_best_model_beside_a_whole_save_is_no_reason_to_refuse(cluster, draft):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    write_saves(job, ["out/ckpt.pt"], 1, 2)
    job.now += 400
    job.write("a", draft, CUT), resubmit(), job.start("ab")
    assert job.read("b")["out/ckpt.pt"] == "2"


HEALTHY = {
    "stage-folders": [["out/stage1/model.pt"], ["out/stage2/model.pt"]],
    "stage-files": [["out/model_stage1.pt"], ["out/model_stage2.pt"]],
    "embeddings": [["emb/chunk_2.pt"], ["emb/chunk_3.pt"]],
    "cached-data": [["cache/shard_2.pt"], ["cache/shard_3.pt"], ["out/ckpt_100.pt"], ["out/ckpt_200.pt"]],
    "frozen-base": [["out/base_model.pt"], ["out/ema.pt", "out/optimizer.pt"]],
    "a-model-named-opt": [["out/opt-125m.pt"], ["out/model.pt"]],
    "later-export": [PAIR, ["out/ema_model.pt"]],
}


@pytest.mark.parametrize("history", HEALTHY.values(), ids=HEALTHY)
def test_whole_files_of_different_ages_are_no_reason_to_refuse(cluster, history):
    job = cluster("abc")
    resubmit = run_unprotected(job, "ab")
    [write_saves(job, names, 2) for names in history]
    resubmit(), job.start("ab")
    assert job.read("b")[history[-1][-1]] == "2" and not job.set_aside("a")


def left(cluster):
    job = cluster("abc")
    return job, run_unprotected(job, "ab")


@pytest.mark.parametrize(
    "name",
    [
        "model_epoch_{}.h5",
        "ckpt_epoch{}_seed42.pt",
        "model_epoch{}_lr0.001.pt",
        "step_{}00_fp16.pt",
        "epoch_{}_resnet50.pt",
    ],
)
def test_a_cut_save_whose_name_ends_in_a_fixed_number_falls_back(cluster, name):
    (job, resubmit), name = left(cluster), f"out/{name}"
    write_saves(job, [name], 2, 3, 4)
    job.now += 400
    job.write("a", name.format(5), "" if name.endswith(".h5") else CUT), resubmit()
    assert not is_refused(job)
    assert job.read("b") == {name.format(4): "4"}


@pytest.mark.parametrize(
    "names",
    [
        ["out/epoch_{}_step_500/model.pt", "out/epoch_{}_step_500/optimizer.pt"],
        ["out/model_epoch{0}_loss0.{0}1.pt", "out/optimizer_epoch{}.pt"],
        ["out/model_{}00.pt", "out/meta_{}00.json"],
    ],
    ids=["step-in-epoch", "loss-in-name", "numbered-note"],
)
def test_a_numbered_save_that_lacks_its_second_file_is_set_aside(cluster, names):
    job, resubmit = left(cluster)
    write_saves(job, names, 2, 3), write_saves(job, names[:1], 4), resubmit(), job.start("ab")
    assert job.read("b") == {name.format(3): "3" for name in names}


def test_a_cut_save_does_not_take_earlier_epochs_whole_saves_along(cluster):
    job, resubmit = left(cluster)
    for epoch in (2, 3):
        write_saves(job, [f"out/epoch_{epoch}_step_{{}}.pt"], 500, 1000)
    job.now += 400
    job.write("a", "out/epoch_4_step_500.pt", CUT), resubmit(), job.start("ab")
    assert list(job.set_aside("a")) == ["out/epoch_4_step_500.pt"]


MIXED = {
    "pix2pix": (["latest_net_G.pth", "latest_net_D.pth"], 1),
    "last_optimizer": (["last_model.pt", "last_optimizer.pt"], 1),
    "sac": (["sac_actor.pth", "sac_critic.pth"], 1),
    "two-optimizers": (["generator.pt", "discriminator.pt", "optimizer_g.pt", "optimizer_d.pt"], 3),
    "scheduler-between": (["optimizer.pt", "scheduler.pt", "model.pt"], 2),
    "a-model-of-any-name": (["resnet.pt", "optimizer.pt"], 1),
}


@pytest.mark.parametrize(("names", "written"), MIXED.values(), ids=MIXED)
def test_a_model_and_its_partner_of_two_saves_are_not_taken_over(cluster, names, written):
    (job, resubmit), names = left(cluster), [f"out/{name}" for name in names]
    write_saves(job, names, 2, 3), write_saves(job, names[:written], 4), resubmit()
    assert is_refused(job), job.read("b")


@pytest.mark.parametrize("later", ["model.onnx", "model_scripted.pt", "val_embeddings.pt", "model_acc0.93.pt"])
def test_a_whole_pair_with_a_later_file_beside_it_is_not_refused(cluster, later):
    job, resubmit = left(cluster)
    write_saves(job, PAIR, 2, 3)
    job.now += 200
    job.write("a", f"out/{later}", 3), resubmit()
    assert not is_refused(job)


@pytest.mark.parametrize("early", ["opt.pkl", "optimizer_config.pkl", "critic_pretrained.pt"])
def test_a_file_from_the_jobs_start_is_no_reason_to_refuse(cluster, early):
    job, resubmit = left(cluster)
    job.write("a", f"out/{early}", 1), write_saves(job, ["out/ckpt.pt"], 2, 3), resubmit()
    assert not is_refused(job)


def test_accelerates_rng_states_are_no_reason_to_refuse(cluster):
    """Rank 1 writes its own at once. Rank 0 first writes the model and the optimizer."""
    job, resubmit = left(cluster)
    for n in (2, 3):
        job.now += 400
        job.write("b", "ckpt/random_states_1.pkl", n)
        for seconds, name in (
            (20, "model.bin"),
            (25, "optimizer.bin"),
            (0, "scheduler.bin"),
            (0, "random_states_0.pkl"),
        ):
            job.now += seconds
            job.write("a", f"ckpt/{name}", n)
    resubmit()
    assert not is_refused(job)


@pytest.mark.parametrize("extra", ["step_{}00/bleu.txt", "step_{}00/val_outputs.npz", "best_{}00.pt"])
def test_a_whole_save_is_kept_though_its_evaluation_did_not_end(cluster, extra):
    job, resubmit = left(cluster)
    weights = "out/ckpt_{}00.pt" if "best" in extra else "out/step_{}00/model.pt"
    for n in (2, 3, 4):
        write_saves(job, [weights], n)
        job.now += 60
        if n < 4 or "best" in extra:
            job.write("a", f"out/{extra.format(n)}", n if n < 4 else CUT)
    resubmit(), job.start("ab")
    assert weights.format(4) in job.read("b"), job.log


def test_an_evaluation_of_an_older_save_does_not_hide_that_the_newest_is_cut(cluster):
    job, resubmit = left(cluster)
    name = "out/checkpoint-{}00/model.pt"
    write_saves(job, [name], 2, 3, 4), job.write("a", name.format(4), CUT)
    write_saves(job, ["out/checkpoint-{}00/eval_results.json"], 3), resubmit(), job.start("ab")
    assert list(job.set_aside("a")) == [name.format(4)]
    assert sorted(folder.name for folder in (job.folder("a") / "out").iterdir()) == ["checkpoint-200", "checkpoint-300"]


@pytest.mark.parametrize(("note", "text"), [("out/latest", "step-{}00"), ("out/progress.json", "{}")])
@pytest.mark.parametrize("tells_of", [3, 4])
def test_a_note_of_the_cut_save_is_not_left_beside_the_one_before(cluster, note, text, tells_of):
    job, resubmit = left(cluster)
    for number in (2, 3, 4):
        write_saves(job, ["out/step-{}00/model.pt"], number)
        if number == tells_of:
            job.write("a", note, text.format(number))
    job.write("a", "out/step-400/model.pt", CUT), resubmit()
    assert is_refused(job) == (tells_of == 4)


def test_results_that_the_ranks_finished_at_different_times_are_no_mixture(cluster):
    job, resubmit = left(cluster)
    write_saves(job, ["out/model.pt", "out/embeddings_rank0.pt"], 2)
    write_on(job, [("b", "out/embeddings_rank1.pt")], 2, gap=35), resubmit(), job.start("ab")
    assert job.read("b")["out/model.pt"] == "2"
