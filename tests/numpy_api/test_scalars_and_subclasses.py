"""What NumPy gives as a scalar behaves as a value, and no mask is lost on the way to a device."""

import random

import numpy as np
import pytest

import anygpu as ag


def test_elements_swap(device):
    a = ag.array([1.0, 2.0], ag.float32, device=device)
    a[0], a[1] = a[1], a[0]
    assert a.tolist() == [2, 1]
    x, wanted = ag.arange(9, dtype=ag.int32, device=device), list(range(9))
    for sequence in (x, wanted):
        random.Random(0).shuffle(sequence)
    assert x.tolist() == wanted


VALUES = {
    "an element": lambda xp, x: x[0, 1],
    "by NumPy integers": lambda xp, x: x[np.int64(0), np.int8(1)],
    "by a found index": lambda xp, x: x[0][x[0].argmax()],
    "from iteration": lambda xp, x: next(iter(x[0])),
    "of no dimensions": lambda xp, x: x[0, 0, ...][()],
    "a sum": lambda xp, x: x.sum(),
    "a median": lambda xp, x: xp.median(x),
    "a product": lambda xp, x: x[0] @ x[1],
    "a norm": lambda xp, x: xp.linalg.norm(x),
    "one of several results": lambda xp, x: xp.linalg.slogdet(x)[1],
    "arithmetic": lambda xp, x: 0 + xp.sqrt(x[0, 0, ...]),
    "a copy of one": lambda xp, x: x.max().copy(),
    "its real part": lambda xp, x: x.max().real,
    "a ufunc's method": lambda xp, x: xp.add.reduce(x[0]),
}
ARRAYS = {
    "a view": lambda xp, x: x[0, 1, ...],
    "a squeezed view": lambda xp, x: xp.squeeze(x[:1, :1]),
    "a reshaped view": lambda xp, x: x[:1, :1].reshape(()),
    "zeros": lambda xp, x: xp.zeros(()),
    "a number": lambda xp, x: xp.asarray(1.0),
    "a scalar made an array": lambda xp, x: xp.asarray(x.sum()),
    "its copy": lambda xp, x: xp.ones(()).copy(),
}


@pytest.mark.parametrize("name", [*VALUES, *ARRAYS])
def test_updates_reach_the_names_that_they_reach_in_numpy(name):
    def program(xp, x):
        s = old = (VALUES | ARRAYS)[name](xp, x)
        s += 10
        x *= 2
        return s, old, x

    wanted = [np.asarray(x).tolist() for x in program(np, np.array([[4.0, 3.0], [2.0, 1.0]]))]
    for call in (program, ag.jit(program)):
        got = call(ag, ag.asarray([[4.0, 3.0], [2.0, 1.0]]))
        for ours, theirs in zip(got, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-15)


def test_a_draw_is_a_value():
    rng = ag.random.default_rng(0)
    for x in (rng.normal(), rng.integers(9), rng.choice([1, 2])):
        before = (old := x).item()
        x += 1
        assert old.item() == before


MASKED = np.ma.masked_greater([1.0, 2, 1e20], 9)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ag.mean(MASKED),
        lambda x: ag.asarray(MASKED, copy=False, device="cpu"),
        lambda x: ag.asarray([[1, 2, 3], MASKED]),
        lambda x: ag.asarray([1.0, np.ma.masked]),
        lambda x: ag.from_dlpack(MASKED),
        lambda x: x + MASKED,
        lambda x: np.concatenate([x, MASKED]),
        lambda x: ag.average(x, weights=MASKED),
        lambda x: ag.quantile(x, MASKED / 10),
        lambda x: x.__setitem__(..., MASKED),
        lambda x: x[MASKED > 1],
        lambda x: ag.random.default_rng(0).normal(MASKED),
    ],
)
def test_a_mask_is_refused(call):
    with pytest.raises(TypeError, match="would lose this one's mask"):
        call(ag.ones(3))


def test_other_subclasses_are_refused_unless_they_mean_no_more(tmp_path):
    class Metres(np.ndarray):
        pass

    for kind in (Metres, np.matrix):
        with pytest.raises(TypeError, match=rf"what a {kind.__name__} means.*numpy.asarray"):
            ag.ones((2, 2)) * np.ones((2, 2)).view(kind)
    mapped = np.memmap(tmp_path / "values", np.float64, "w+", shape=2)
    assert ag.sum(mapped).item() == ag.sum(np.ma.zeros(2)).item() == 0
