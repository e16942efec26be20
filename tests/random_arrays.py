"""Seeded views of random arrays, on the host and on a device alike."""

import numpy as np

import anygpu as ag
from anygpu._core.dtypes import ELEMENT, is_float


def some_dtype(random, device, kinds="biuf"):
    """Kind "f" includes bfloat16."""
    choices = [d for d in ELEMENT if ("f" if is_float(d) else d.kind) in kinds]
    return choices[random.integers(len(choices))]


def some_shape(random, extents=(0, 1, 1, 2, 3, 4, 5, 8, 17, 36), most_axes=4):
    while True:
        shape = tuple(random.choice(extents, random.integers(most_axes + 1)).tolist())
        if np.prod(shape) <= 30_000:
            return shape


def twins(random, shape, dtype, device, special=False, high=6):
    """Small whole numbers, so that most arithmetic is exact, in a random layout."""
    order = random.permutation(len(shape)).tolist() if random.random() < 0.4 else range(len(shape))
    steps = random.choice([1, 1, 1, 1, 2, -1], len(shape)).tolist()
    leads = random.choice([0, 0, 0, 1, 4], len(shape)).tolist()
    parts = list(zip(order, steps, leads, strict=True))
    whole = [shape[axis] * abs(step) + lead for axis, step, lead in parts]
    values = np.asarray(random.integers(0 if dtype.kind in "bu" else -high, high, whole))
    if dtype.kind == "c":
        values = np.asarray(values + 1j * random.integers(-high, high, whole))
    values = values.astype(dtype)
    if special and is_float(dtype) and values.size:
        count = random.integers(3)
        chosen = random.choice([np.nan, np.inf, -np.inf], count)
        values.flat[random.integers(values.size, size=count)] = chosen
    crop = (*(slice(lead, None) for lead in leads), ...)
    walk = (*(slice(None, None, step) for step in steps), ...)
    back = np.argsort(order).tolist()
    ours = ag.asarray(values, device=device)[crop][walk]
    return values[crop][walk].transpose(back), ag.permute_dims(ours, back)


def exact(values):
    """For a reference that neither rounds nor overflows on the way."""
    return values.astype(np.float64) if is_float(values.dtype) else values


def assert_same(ours, wanted, dtype=None):
    got = np.asarray(ours)
    assert got.shape == np.shape(wanted)
    assert dtype is None or got.dtype == dtype
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(exact(got), exact(np.asarray(wanted).astype(got.dtype)))
