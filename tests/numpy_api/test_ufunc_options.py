"""`out=`, `where=`, `initial=` and `dtype=`, and the methods of ufuncs, beside NumPy's."""

import pickle

import numpy as np
import pytest

import anygpu as ag

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 5))
WHOLE = RANDOM.integers(1, 9, (3, 5))
MASK = np.array([True, False, True, True, False])
HOLED = np.where(WHOLE[0, 1] == WHOLE, np.nan, X)


def agree(call, *arrays):
    """By our names, by NumPy's on our arrays, and under `jit`. Changes to the arrays count too."""
    hosts = [array.copy() for array in arrays]
    wanted = call(np, *hosts)
    for run, xp in ((call, ag), (call, np), (ag.jit(call), ag)):
        ours = [ag.asarray(array) for array in arrays]
        pairs = list(zip(ours, hosts, strict=True))
        result = run(xp, *ours)
        for got, right in pairs + ([] if wanted is None else [(result, wanted)]):
            assert isinstance(got, ag.Array)
            step = 1e-6 if got.dtype == np.float32 else 1e-12
            np.testing.assert_allclose(np.asarray(got), right, rtol=step, strict=True)


OPTIONS = {
    "out broadcasts": lambda xp, x, m: xp.add(x[0].copy(), 1, out=x),
    "out in a tuple": lambda xp, x, m: xp.negative(x[1].copy(), out=(x,)),
    "numbers into out": lambda xp, x, m: xp.add(1, 2, out=x),
    "where": lambda xp, x, m: xp.divide(1, x, out=x, where=m),
    "where of one operand": lambda xp, x, m: xp.sqrt(x, out=x, where=x > 0),
    "where of a comparison": lambda xp, x, m: xp.less(x[0], 0, out=m, where=[1, 0, 1, 0, 1]),
    "where of a power": lambda xp, x, m: xp.power(x, 2, x, where=m),
    "dtype": lambda xp, x, m: xp.multiply(x, 0.1, dtype=np.float32),
    "dtype of bools": lambda xp, x, m: xp.add(m, m, dtype=np.int8),
    "out of a sum": lambda xp, x, m: xp.sum(x[1:], 0, None, x[0]),
    "a wider out": lambda xp, x, m: xp.sum(xp.full((9, 5), 6e4, np.float16), 0, out=x[0]),
    "out of a method": lambda xp, x, m: x[1:].mean(axis=0, out=x[0]),
    "out of a running sum": lambda xp, x, m: xp.cumsum(x, 1, out=x),
    "out of matmul": lambda xp, x, m: xp.matmul(x[:, :3], x, out=x),
    "out of dot": lambda xp, x, m: xp.dot(x[:, :3].copy(), x.copy(), out=x),
    "out of a join": lambda xp, x, m: xp.concatenate([x[1:] + 0, x[:1] + 0], out=x),
    "out of take": lambda xp, x, m: xp.take(x, [2, 0, 1], axis=0, out=x),
    "dtype of a join": lambda xp, x, m: xp.stack([x, x], dtype=np.float32),
    "dtype of a variance": lambda xp, x, m: xp.var(x.astype(np.float32), 1, np.float64),
    "initial": lambda xp, x, m: xp.sum(x, initial=5) + x.prod(1, initial=2),
    "initial of nothing": lambda xp, x, m: xp.max(x[:0], 0, initial=-1),
    "any and all": lambda xp, x, m: xp.any(x > 1, 1, where=m) ^ xp.all(x > -1, 1, where=m),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    agree(OPTIONS[name], X, MASK)


@pytest.mark.parametrize("skips", ["", "nan"])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std"])
def test_reductions_where(name, skips):
    options = {} if name in ("mean", "var", "std") else {"initial": 0.5}

    def call(xp, x, mask):
        return getattr(xp, skips + name)(x, axis=1, where=mask, keepdims=True, **options)

    for mask in (MASK, ~MASK | (np.arange(5) == 0)):
        agree(call, HOLED, mask)
    agree(call, WHOLE, MASK)


FOLDS = [
    "add",
    "multiply",
    "maximum",
    "subtract",
    "divide",
    "logaddexp",
    "bitwise_and",
    "bitwise_xor",
    "logical_or",
]


@pytest.mark.parametrize("name", FOLDS)
def test_reduce_accumulate_and_outer(name):
    small = WHOLE.astype(np.int32)
    agree(lambda xp, x: getattr(xp, name).reduce(x), small)
    agree(lambda xp, x: getattr(xp, name).accumulate(x, 1), small)
    agree(lambda xp, x: getattr(xp, name).outer(x[0], x), small)
    options = {"initial": 3, "keepdims": True}
    agree(
        lambda xp, x, m: getattr(xp, name).reduce(x, 1, where=m, **options),
        small * 1.0 if name in ("divide", "logaddexp") else small,
        MASK,
    )


def test_reduce_over_several_axes_and_none():
    agree(lambda xp, x: xp.bitwise_or.reduce(x, None), WHOLE)
    agree(lambda xp, x: xp.bitwise_and.reduce(x[:0]), WHOLE)
    agree(lambda xp, x: xp.minimum.reduce(x[1:], out=x[0]), WHOLE)
    agree(lambda xp, x: xp.add.reduceat(x, [0, 3, 3, 1], 1), WHOLE)
    assert ag.add.reduce([1, 2, 3]).item() == 6


KEYS = {
    "repeated": lambda i: (i, slice(None)),
    "pairs": lambda i: (i, i[::-1]),
    "columns": lambda i: (slice(1, None), i),
    "a square": lambda i: (i[:, None], i),
    "a slice": lambda i: (slice(None), 1),
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("name", ["add", "subtract", "maximum"])
def test_at(name, key):
    indices = np.array([0, 2, -1, 0])
    values = RANDOM.normal(size=X[KEYS[key](indices)].shape)
    agree(lambda xp, x, i, v: getattr(xp, name).at(x, KEYS[key](i), v), X, indices, values)


def test_at_on_a_device(device):
    counts = ag.zeros(3, ag.int32, device=device)
    ag.add.at(counts[::-1], ag.asarray([0, 0, 1, 0], ag.int32, device=device), 2)
    assert counts.tolist() == [0, 2, 6]


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: xp.floor_divide.at(x[0], [1, 1, -4, 2], [2, 1, 3, 2]),
        lambda xp, x: xp.negative.at(x, [0, 0, 1]),
        lambda xp, x: xp.add.at(x[0], [0, 0], 0.6),
        lambda xp, x: xp.bitwise_xor.at(x, WHOLE > 4, 3),
    ],
)
def test_at_applies_any_ufunc_in_order(call):
    x, wanted = ag.asarray(WHOLE * 10), WHOLE * 10
    call(ag, x)
    call(np, wanted)
    assert x.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ag.add(x, 1, out=x[0]), ValueError, "does not fit in"),
        (lambda x: ag.add(x, 1, out=x, where=x), TypeError, "holds bools, not float64"),
        (lambda x: ag.add(x, 1, dtype=int), TypeError, "not computed as int64"),
        (lambda x: ag.max(x, where=x > 0), ValueError, "needs `initial`"),
        (lambda x: ag.subtract.reduce(x, None), ValueError, "takes one axis"),
        (lambda x: ag.subtract.reduce(x[:0]), ValueError, "there is no value"),
        (lambda x: ag.less.reduce(x), TypeError, "takes bools"),
        (lambda x: ag.add.at(x, [3], 1), IndexError, "out of range"),
        (lambda x: ag.add.at(x, [0]), ValueError, "takes a second operand"),
        (lambda x: ag.add.at(X, [0], 1), TypeError, "takes anygpu arrays"),
        (lambda x: ag.jit(lambda x: ag.negative.at(x, [0]))(x), RuntimeError, "cannot trace"),
    ],
)
def test_refusals_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(ag.asarray(X))


def test_ufuncs_are_pickled_by_name():
    assert pickle.loads(pickle.dumps([ag.pow, ag.less])) == [ag.pow, ag.less]
