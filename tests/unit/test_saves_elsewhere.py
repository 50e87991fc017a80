"""Which paths outside the protected folder may be checkpoints."""

import pytest

from raybootstrap.onhost.checkpoints.elsewhere import may_be_a_checkpoint


@pytest.mark.parametrize("folder", ["/run", "/proc", "/dev", "/sys", "/opt/ml"])
def test_a_folder_is_not_the_systems_because_its_name_begins_alike(folder):
    assert not may_be_a_checkpoint(f"{folder}/model.pt") and may_be_a_checkpoint(f"{folder}s/model.pt")


@pytest.mark.parametrize(
    ("path", "may_be"),
    [
        ("/home/me/.cache/chat/base_checkpoints/model_000100.pt", True),
        ("/home/me/.cache/torch/hub/checkpoints/resnet50.pth", False),
        ("/scratch/torch_cache/hub/checkpoints/resnet50.pth", False),
        ("/home/me/.cache/huggingface/download/model.ckpt", False),
    ],
)
def test_a_hubs_downloads_are_no_checkpoints(path, may_be):
    assert may_be_a_checkpoint(path) == may_be
