"""`while_loop` and `scan`, eagerly and under `jit`, against Python's loops over NumPy."""

import numpy as np
import pytest
from fake_gpu import fake_gpu

import anygpu as ag

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, ag.jit], ids=["eager", "jit"])


def on(device, values):
    return ag.asarray(np.asarray(values, np.int32), device=device)


@both_ways
def test_a_while_loop_runs_as_long_as_the_values_say(device, wrap):
    def steps_of_collatz(x):
        def body(state):
            x, steps = state
            return ag.where(x % 2 == 0, x // 2, 3 * x + 1), steps + 1

        return ag.while_loop(lambda state: state[0] != 1, body, (x, np.int32(0)))[1]

    function = wrap(steps_of_collatz)
    assert [int(function(on(device, n))) for n in (1, 2, 4, 6, 27)] == [0, 1, 2, 8, 111]


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_and_stacks(device, wrap, reverse):
    def step(carry, x):
        a, b = carry
        return (b, (a + b * x["gain"] + x["shift"].sum(dtype=a.dtype)) % 97), {"a": a, "sum": b[0]}

    function = wrap(lambda carry, xs: ag.scan(step, carry, xs, reverse=reverse))
    for count in (5, 2, 0):
        rng = np.random.default_rng(count)
        xs = {"gain": rng.integers(9, size=count), "shift": rng.integers(9, size=(count, 2))}
        carry, rows = (np.arange(3), np.ones(3, int)), []
        for index in range(count)[:: -1 if reverse else 1]:
            carry, y = step(carry, {name: x[index] for name, x in xs.items()})
            rows.insert(0 if reverse else len(rows), y)
        start = on(device, range(3)), on(device, [1, 1, 1])
        last, ys = function(start, {name: on(device, x) for name, x in xs.items()})
        np.testing.assert_array_equal(list(map(np.asarray, last)), carry)
        assert (ys["a"].shape, ys["sum"].shape) == ((count, 3), (count,))
        assert all(ys[name].tolist() == [y[name].tolist() for y in rows] for name in ys)


@both_ways
@pytest.mark.parametrize("count", [1, 2, 300, 1001])
def test_state_may_be_updated_in_place_or_permuted(wrap, count):
    def function(a, b, total):
        def step(carry, _):
            a, b, c = carry
            a[1:] += a[:-1] % 3
            total[...] += a[-1]
            return (a, c.T[::-1], b + a[:2]), None

        return ag.scan(step, (a, b, b), length=count)[0]

    given = [on("cpu", x) for x in (range(1, 6), [[1, 2], [3, 4]], 0)]
    a, b, total = np.arange(1, 6), np.array([[1, 2], [3, 4]]), 0
    c = b
    for _ in range(count):
        a[1:] += a[:-1] % 3
        b, c, total = c.T[::-1], b + a[:2], total + a[-1]
    assert [x.tolist() for x in wrap(function)(*given)] == [a.tolist(), b.tolist(), c.tolist()]
    assert [x.tolist() for x in given] == [[1, 2, 3, 4, 5], [[1, 2], [3, 4]], total]


@both_ways
def test_loops_nest_and_keep_outer_temporaries(wrap):
    other, _ = fake_gpu()

    def function(xs, limit):
        offsets = ag.cumsum(xs)  # which must survive the temporaries of every iteration

        def step(total, x):
            def body(n):
                return n + (ag.cumsum(offsets * n) % 3).to_device(other).max().to_device("cpu") + 1

            found = ag.while_loop(lambda n: n < limit, body, x)
            return total + found, found

        return ag.scan(step, 0, xs)

    jitted, xs = wrap(function), np.array([1, 9, 4])
    for limit in (8, 11, 20, 21):
        wanted = []
        for n in xs:
            while n < limit:
                n += (np.cumsum(np.cumsum(xs) * n) % 3).max() + 1
            wanted.append(n)
        total, found = jitted(ag.asarray(xs, device="cpu"), limit)
        assert (int(total), found.tolist()) == (sum(wanted), wanted)


def test_a_long_scan_is_traced_once_and_submitted_seldom():
    (device, driver), calls = fake_gpu(), []

    def step(u, _):
        calls.append(None)
        return u[::-1] + 1, None

    function = ag.jit(lambda u: ag.scan(step, u, length=10_001)[0])
    assert function(on(device, [0, 1])).tolist() == [10_002, 10_001]
    assert len(calls) == 1 and len(function._last_plan.commands) == 2
    assert len(driver.arguments_of("replay")) < 50 and len(driver.arguments_of("download")) == 1


@both_ways
@pytest.mark.parametrize(
    ("loop", "error", "message"),
    [
        (
            lambda x: ag.while_loop(lambda s: s > 0, abs, x),
            TypeError,
            r"one truth value, not shape",
        ),
        (lambda x: ag.while_loop(lambda s: True, lambda s: s[1:], x), TypeError, r"shape \(2,\)"),
        (lambda x: ag.while_loop(lambda s: True, lambda s: s / 2, x), TypeError, "into float64"),
        (lambda x: ag.while_loop(lambda s: True, lambda s: s[0], (x,)), TypeError, "its state"),
        (lambda x: ag.scan(lambda c, y: c, x, x), TypeError, "must return a pair"),
        (lambda x: ag.scan(divmod, "text", x), TypeError, "arrays and numbers, not str"),
        (lambda x: ag.scan(divmod, x, (x, x[1:])), ValueError, r"it got \[2, 3\]"),
        (lambda x: ag.scan(divmod, x), ValueError, "or a length"),
        (lambda x: ag.scan(divmod, x, x[0]), ValueError, "needs an axis"),
    ],
)
def test_a_bad_loop_is_refused(wrap, loop, error, message):
    with pytest.raises(error, match=message):
        wrap(loop)(on("cpu", [1, 2, 3]))


@both_ways
def test_gradients_pass_through_a_scan(wrap):
    def loss(rate, xs):
        last, ys = ag.scan(lambda c, x: (c * rate + x, c * c), 1.0, xs)
        return last + ys.sum()

    rate, xs = ag.asarray(0.5, device="cpu"), ag.asarray([2.0, 3.0], device="cpu")
    # With c = rate + xs[0], the loss is c * rate + xs[1] + 1 + c * c.
    by_rate, by_xs = wrap(ag.grad(loss, argnums=(0, 1)))(rate, xs)
    assert (float(by_rate), by_xs.tolist()) == (8.0, [5.5, 1.0])


def test_gradients_pass_through_an_eager_while_loop_only():
    slope = ag.grad(lambda x: ag.while_loop(lambda y: y < 20, lambda y: y * x, x))
    x = ag.asarray(3.0, device="cpu")
    assert float(slope(x)) == 27
    with pytest.raises(RuntimeError, match="gradients cannot pass through `while_loop`"):
        ag.jit(slope)(x)
