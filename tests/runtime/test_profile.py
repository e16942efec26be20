import json

import numpy as np
import pytest

import anygpu as ag
from anygpu import nn, quant

pytestmark = pytest.mark.default_float32


def layer(x, weight):
    return nn.silu(nn.linear(x, weight))


@pytest.fixture
def inputs(device):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((48, 64), np.float32)
    x = ag.asarray(rng.standard_normal((1, 64), np.float32), device=device)
    return x, quant.from_bytes(weight, "F32", weight.shape, device)


@pytest.mark.smoke
def test_eager_and_replayed_launches_are_timed_and_still_right(inputs):
    fast = ag.jit(layer)
    plain = np.asarray(layer(*inputs))
    fast(*inputs)
    with ag.profile() as profile:
        results = layer(*inputs), fast(*inputs)
    layer(*inputs)
    for result in results:
        np.testing.assert_allclose(np.asarray(result), plain, rtol=1e-5)
    assert [event.operator for event in profile.events] == ["MatVec", "Elementwise", "MatVec"]
    product = profile.events[0]
    assert product.shapes == ((1, 48), (48, 64), (1, 64))
    assert product.flops_per_second * product.duration == pytest.approx(2 * 48 * 64)
    moved = product.gigabytes_per_second * 1e9 * product.duration
    assert moved == pytest.approx(4 * (48 * 64 + 64 + 48))
    starts = [event.start for event in profile.events]
    assert starts == sorted(starts)


def test_the_three_forms_agree(tmp_path):
    x = ag.ones((3, 40), device="cpu")
    with ag.profile() as profile:
        x + x, x + x, nn.rms_norm(x)
    rows = [line.split() for line in profile.table().splitlines()[1:]]
    assert sorted((row[1], row[2]) for row in rows)[0] == ("elementwise", "2")
    profile.save(tmp_path / "trace.json")
    profile.save(tmp_path / "launches.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "launches.jsonl").read_text().splitlines()]
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in trace if event["ph"] == "X"]
    assert len(lines) == 3
    assert [event["dur"] for event in slices] == [line["duration"] * 1e6 for line in lines]


def test_a_bad_index_is_still_reported():
    x, indices = ag.ones(4, device="cpu"), ag.asarray([9], device="cpu")
    with ag.profile() as profile, pytest.raises(IndexError):
        np.asarray(x[indices])
    assert profile.events[0].gigabytes_per_second is None
