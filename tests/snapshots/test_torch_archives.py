"""Archives that the real torch wrote, to their end or until an error."""

import subprocess
import sys

from raybootstrap.onhost.checkpoints import signs

SAVES = """
import contextlib, os, numpy, torch
from torch import serialization

class Unpicklable:
    def __reduce__(self):
        raise RuntimeError

shared = torch.ones(8)
state = {"7": "12", "model": torch.nn.Linear(2, 2).state_dict(), "tied": [shared, shared[2:]], "none": torch.ones(0)}
for protocol in (2, 5):
    torch.save(state, f"whole-{protocol}.pt", pickle_protocol=protocol)
torch.save({}, "whole-empty.pt")
torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), "whole-script.pt")
numpy.savez("whole.npz", version=1, byteorder=2)
with contextlib.suppress(RuntimeError):
    torch.save({**state, "last": Unpicklable()}, "cut-in-the-pickle.pt")

numpy.save("cut.npy", numpy.ones((100, 100)))
numpy.save("may-be-followed.npy", numpy.ones((100, 100)))
os.truncate("cut.npy", os.path.getsize("cut.npy") - 1)

# As on a GPU, each tensor's device is a new string. Frames of the pickle begin among those.
serialization.location_tag = lambda storage: "cuda:" + str(0)
for padding in range(0, 60, 5):
    many = {"note": "x" * padding, **{f"layers.{number}.weight": torch.ones(1) for number in range(2000)}}
    torch.save(many, f"whole-many-{padding}.pt", pickle_protocol=4)

class FailsAtTheLastTensor:
    def __init__(self, writer):
        self.writer = writer
    def write_record(self, name, *rest):
        if name == "data/3":
            raise RuntimeError("CUDA error")
        self.writer.write_record(name, *rest)

save = serialization._save
serialization._save = lambda what, writer, *rest: save(what, FailsAtTheLastTensor(writer), *rest)
for protocol in (2, 5):
    with contextlib.suppress(RuntimeError):
        torch.save(state, f"cut-in-a-tensor-{protocol}.pt", pickle_protocol=protocol)
"""


def test_a_save_that_raised_is_not_whole_although_torch_has_closed_its_archive(tmp_path):
    subprocess.run([sys.executable, "-c", SAVES], cwd=tmp_path, check=True)
    verdicts = {file.name: signs.is_whole(str(file)) for file in tmp_path.iterdir()}
    assert verdicts.pop("may-be-followed.npy") is None
    assert verdicts == {name: name.startswith("whole") for name in verdicts} and len(verdicts) == 21
