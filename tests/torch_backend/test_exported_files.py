"""`anygpu.torch.load`."""

import zipfile

import numpy as np
import pytest
import torch
from compiling import nmse
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import anygpu as ag
from anygpu.torch import load

pytestmark = pytest.mark.oracle


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(8, 8), torch.randn(8)

    def forward(self, x, *, gate, times):
        y = self.linear(x) + self.offset
        y = nn.functional.scaled_dot_product_attention(y, y, y) * gate * times
        return {"mixed": y, "more": [y.flatten()[::2], x.clone(), torch.ones(x.shape[0])]}


def saved(folder, model, *inputs, core=False, **options):
    exported = torch.export.export(model, inputs, **options)
    torch.export.save(exported.run_decompositions() if core else exported, folder / "model.pt2")
    return folder / "model.pt2"


def saved_mixer(folder, core=False):
    model, length = Mixer(), Dim("length", min=3, max=20)
    keywords = {"gate": torch.randn(5, 1), "times": 3}
    shapes = {"x": {0: Dim("batch"), 1: length}, "gate": {0: length}, "times": None}
    options = {"kwargs": keywords, "dynamic_shapes": shapes, "core": core}
    return model, saved(folder, model, torch.randn(2, 5, 8), **options)


@pytest.fixture(scope="module")
def mixer(tmp_path_factory):
    return saved_mixer(tmp_path_factory.mktemp("exported"))


def tensors(tree):
    return pytree.tree_map(lambda x: torch.from_numpy(np.asarray(x)), tree)


def check_mixer(model, path, device):
    ours = load(path, device, strict=True)
    for batch, length in [(2, 5), (1, 7)]:
        x, gate = torch.randn(batch, length, 8), torch.randn(length, 1)
        given, gates = (ag.asarray(t.numpy(), device=device) for t in (x, gate))
        got = ours(given, times=3, gate=gates)
        assert got["mixed"].device is given.device
        assert nmse(tensors(got), model(x, gate=gate, times=3)) < 1e-10
        for result in got["more"]:  # they are the caller's own
            result += 1
        assert nmse(tensors(ours(given, times=3, gate=gates)), model(x, gate=gate, times=3)) < 1e-10


def test_arrays_stay_on_the_device(mixer, device):
    check_mixer(*mixer, device)


def test_a_file_already_lowered_to_core_aten(tmp_path):
    check_mixer(*saved_mixer(tmp_path, core=True), "cpu")


def test_wrong_arguments_are_named(mixer):
    ours = load(mixer[1], "cpu")

    def ones(*shape, dtype=ag.float32, device="cpu"):
        return ag.ones(shape, dtype, device=device)

    usual = {"gate": ones(5, 1), "times": 3}
    for x, keywords, words in [
        (torch.ones(2, 5, 8), usual, "x must be an anygpu array, not Tensor"),
        (ones(2, 5, 8, device="cpu+floor"), usual, "x is on cpu.floor"),
        (ones(2, 5, 8, dtype=ag.float16), usual, "x must be float32"),
        (ones(5, 8), usual, "x must have 3 axes"),
        (ones(2, 5, 9), usual, "axis 2 of x is 9, but was exported as 8"),
        (ones(2, 21, 8), usual, "exported for 3 to 20"),
        (ones(2, 6, 8), usual, "axis 0 of gate is 5, but the other sizes require 6"),
        (ones(2, 5, 8), usual | {"times": 4}, "exported with times=3"),
        (ones(2, 5, 8), {}, "exported for arguments"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ours(x, **keywords)


def test_wrong_files_are_named(mixer, tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.pt2", "cpu")
    torch.save(mixer[0].state_dict(), tmp_path / "weights.pt")
    (tmp_path / "cut.pt2").write_bytes(mixer[1].read_bytes()[:1000])
    for name in ("weights.pt", "cut.pt2"):
        with pytest.raises(ValueError, match=f"{name} is not a whole file"):
            load(tmp_path / name, "cpu")
    with zipfile.ZipFile(mixer[1]) as whole, zipfile.ZipFile(tmp_path / "part.pt2", "w") as part:
        for name in whole.namelist():
            part.writestr(name, b"{}" if name.endswith("model.json") else whole.read(name))
    with pytest.raises(ValueError, match=r"cannot read .*part\.pt2"):
        load(tmp_path / "part.pt2", "cpu")


def test_state_gaps_and_sizes_that_values_decide(tmp_path):
    class Positives(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            x -= 0.5
            return x[x > 0] * self.calls

    path, model = saved(tmp_path, Positives(), torch.randn(9)), Positives()
    with pytest.raises(NotImplementedError, match="with a mask"):
        load(path, "cpu", strict=True)
    with pytest.warns(UserWarning, match="aten.index.Tensor with a mask"):
        ours = load(path, "cpu")
    x = torch.linspace(-1, 3, 9)
    given = ag.asarray(x.numpy(), device="cpu")
    for _ in range(3):
        assert nmse(tensors((ours(given), given)), (model(x), x)) == 0
