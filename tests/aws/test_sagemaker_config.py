import json

import pytest
from sagemaker_training import mapping

from raybootstrap.actions.managed.verdict import Verdict
from raybootstrap.core.findings import Failure, error
from raybootstrap.sources.sagemaker import read_job
from raybootstrap.sources.sagemaker_env import Hardware, container_environment

VALUES = {
    "lr": 0.001,
    "name": "it's $(id)",
    "version": "1.10",
    "fast": True,
    "k": 3,
    "opts": {"b": 1, "a": "x"},
    "no": None,
}


@pytest.fixture
def job(tmp_path):
    def read(hyperparameters=None, **resources):
        files = {
            "resourceconfig": {"current_host": "algo-2", "hosts": ["algo-1", "algo-2"], **resources},
            "hyperparameters": hyperparameters or {},
            "inputdataconfig": {"train-data": {"TrainingInputMode": "File"}},
        }
        (tmp_path / "input/config").mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / f"input/config/{name}.json").write_text(json.dumps(content))
        return read_job(tmp_path)

    return read


@pytest.mark.parametrize("hosts", [["algo-10", "algo-2", "algo-1"], ["algo-1", "algo-10", "algo-2"]])
def test_the_head_does_not_depend_on_the_order(job, hosts):
    assert job(hosts=hosts).inventory.names == ["algo-1", "algo-2", "algo-10"]


def test_sdk_2s_arguments_are_those_of_the_real_toolkit(job):
    encoded = {key: json.dumps(value) for key, value in {**VALUES, "sagemaker_program": "entrypoint.py"}.items()}
    assert job(encoded).arguments == mapping.to_cmd_args(VALUES)


def test_sdk_3s_arguments_stay_as_typed(job):
    encoded = {key: value if isinstance(value, str) else json.dumps(value) for key, value in VALUES.items()}
    assert job(encoded).arguments == [word for key in sorted(encoded) for word in (f"--{key}", encoded[key])]


def test_a_bare_container_gets_the_usual_variables(job):
    groups = [
        {"instance_group_name": "gpus", "instance_type": "ml.p5.48xlarge", "hosts": ["algo-3", "algo-2"]},
        {"instance_group_name": "data", "instance_type": "ml.c5.xlarge", "hosts": ["algo-1"]},
    ]
    described = job({"learning-rate": "1.10"}, instance_groups=groups, current_group_name="gpus", topology=None)
    env = container_environment(described, {"NCCL_SOCKET_IFNAME": "eth1"}, Hardware(96, 8, False))
    expected = {
        "SM_HOSTS": '["algo-1","algo-2","algo-3"]',
        "SM_CURRENT_HOST": "algo-2",
        "SM_CURRENT_INSTANCE_GROUP_HOSTS": '["algo-2","algo-3"]',
        "SM_IS_HETERO": "true",
        "SM_NUM_GPUS": "8",
        "SM_CHANNEL_TRAIN_DATA": "/opt/ml/input/data/train-data",
        "SM_HP_LEARNING_RATE": "1.10",
        "NCCL_SOCKET_IFNAME": "eth1",
    }
    assert {name: env[name] for name in expected} == expected


@pytest.mark.parametrize("infiniband", [True, False])
def test_what_the_toolkit_injects_is_dropped(job, infiniband):
    injected = {"SM_TRAINING_ENV": "{}", "NCCL_SOCKET_IFNAME": "eth0", "NCCL_IB_DISABLE": "1", "MASTER_PORT": "7777"}
    env = container_environment(job(), injected, Hardware(1, 0, infiniband))
    assert set(injected) & set(env) == {"SM_TRAINING_ENV", *([] if infiniband else ["NCCL_IB_DISABLE"])}


def test_outside_sagemaker_it_says_so(tmp_path):
    with pytest.raises(Failure, match=r"resourceconfig\.json: No such file"):
        read_job(tmp_path)


def test_the_cause_and_a_tracebacks_end_fit_what_sagemaker_shows():
    message = "\n".join(["rank 1 on algo-2 exited with status 1.", *["  File " + "x" * 150] * 19, "ValueError: why"])
    reason = Verdict.of_exception(Failure(error("job-failed", ["algo-2"], message, ""))).reason
    assert reason.startswith("rank 1 on algo-2") and "ValueError: why" in reason[:1024]
