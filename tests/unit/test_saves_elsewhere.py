"""Which paths outside the protected folder may be checkpoints."""

import pytest

from raybootstrap.onhost.checkpoints.elsewhere import NO_CHECKPOINTS


@pytest.mark.parametrize("folder", ["/run", "/proc", "/dev", "/sys", "/opt/ml"])
def test_a_folder_is_not_the_systems_because_its_name_begins_alike(folder):
    assert NO_CHECKPOINTS.search(f"{folder}/model.pt") and not NO_CHECKPOINTS.search(f"{folder}s/model.pt")
