"""`y[mask] = f(x[mask])` under `jit`."""

import numpy as np
import pytest

import anygpu as ag


def run(statement, xp, x, y):
    exec(statement, {"xp": xp, "np": np, "x": x, "y": y, "m": x > 0, "rows": y[:, 0] > 0})


def arrays():
    return np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)


@pytest.mark.parametrize(
    "statement",
    [
        "x[m] = xp.sqrt(x[m])",
        "x[m] += 1",
        "y[m] *= 2 - x[m] ** 2",
        "x[x > 0] = np.log(x[x > 0])",
        "x[(x * 2 > y) & ~m] = -y[(x * 2 > y) & ~m]",
        "x[m] = xp.where(x[m] > y[m], xp.clip(y[m], 0, 1), x.max())",
        "x[rows] = x[rows] * y[0] + y[rows].astype(xp.int8)",
        "x[:, rows] -= y[:, rows]",
        "x.T[m] = abs(x[m])",
        "s = x[m]; x += 1; y[m] = s",
        "s = x[m]; s += 1; y[m] = s",
        "x[:0][m[:0]] += 1; x += 1",
    ],
)
def test_it_is_numpys(statement):
    hosts = arrays()
    x, y = (ag.asarray(host, device="cpu") for host in hosts)
    run(statement, np, *hosts)
    ag.jit(run)(statement, ag, x, y)
    np.testing.assert_allclose([np.asarray(x), np.asarray(y)], hosts, 1e-5, 1e-6)
    assert not np.array_equal(hosts, arrays())


def test_it_is_one_launch(device):
    def soften(x, limit):
        x[x > limit] = limit + (x[x > limit] - limit) / 2

    function, x = ag.jit(soften), ag.arange(6, dtype=ag.float32, device=device)
    for limit in (4.0, 2.0, 1.0):
        function(x, limit)
    assert x.tolist() == [0, 1, 1.5, 1.75, 2, 2.125]
    assert len(function._last_plan.commands) == 1


@pytest.mark.parametrize(
    "statement",
    [
        "x[m] = x[y > 0]",
        "x[x > 0] = x[x > 1]",
        "x[m] = x[m] + y[~m]",
        "s = x[x > 0]; x += 1; x[x > 0] = s",
        "s = x[m]; m[0] = True; x[m] = s",
        "x[m] = x[m] / len(x[m])",
        "x[m] = x[m] / x[m].size",
        "x[m] = x[m][::-1]",
        "x[m] = np.cumsum(x[m])",
        "x[m] = x[m] * y[0]",
        "x[rows] = x[:, rows]",
        "x[...] = x[m]",
    ],
)
def test_what_depends_on_the_count_is_refused(statement):
    x, y = (ag.asarray(host, device="cpu") for host in arrays())
    with pytest.raises(RuntimeError, match="a shape that depends on the values"):
        ag.jit(run)(statement, ag, x, y)


def test_a_selection_cannot_be_returned():
    with pytest.raises(RuntimeError, match="a shape that depends on the values"):
        ag.jit(lambda x: [x[x > 0] * 2])(ag.ones(2, device="cpu"))
