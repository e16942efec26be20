"""`jit` sees what Python code reads, and repeats what it changes."""

import collections
import dataclasses
import decimal
import fractions
import functools
import gc
import math
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import anygpu as ag
from anygpu import tree_util

pytestmark = pytest.mark.filterwarnings("error:jit runs")


def ones(dtype=ag.float32):
    return ag.ones(3, dtype=dtype, device="cpu")


def plain(tree):
    """With types and signs, so that 4 is not 4.0."""
    if isinstance(tree, ag.Array | np.ndarray):
        return tree.dtype.name, repr(tree.tolist())
    if isinstance(tree, dict):
        return [(repr(key), plain(item)) for key, item in tree.items()]
    if isinstance(tree, list | tuple | collections.deque):
        return type(tree).__name__, [plain(item) for item in tree]
    return plain(vars(tree)) if hasattr(tree, "__dict__") else repr(tree)


def agrees(story, traces=None):
    """A story is a generator that takes a decorator. It must yield the same with `jit`."""
    made = []

    def jit(function):
        made.append(ag.jit(function))
        return made[-1]

    found = [[plain(each) for each in story(decorate)] for decorate in (lambda f: f, jit)]
    assert found[1] == found[0]
    assert len({repr(each) for each in found[0]}) > 1
    if traces is not None:
        assert len(list(made[0]._traces())) <= traces
        assert made[0]._misses == 0  # its last call was a replay


@dataclasses.dataclass
class State:
    u: ag.Array
    t: float = 0.0
    steps: int = 0


class Plain:
    def __init__(self, u, t=0.0, steps=0):
        self.u, self.t, self.steps = u, t, steps


class Slotted:
    __slots__ = ("steps", "t", "u")
    __init__ = Plain.__init__


@tree_util.register_pytree_node_class
class Registered(Plain):
    def tree_flatten(self):
        return (self.u, self.t, self.steps), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize(
    "kind", [State, Plain, Slotted, Registered, lambda u: types.SimpleNamespace(**vars(Plain(u)))]
)
@pytest.mark.parametrize("captured", [False, True])
def test_attributes_are_updated(kind, captured):
    def advance(s):
        s.u = s.u * 0.5 + s.t
        s.t += 0.25
        s.steps += 1

    def story(jit):
        state = kind(ones())
        step = jit(lambda: advance(state)) if captured else functools.partial(jit(advance), state)
        for _ in range(12):
            before = state.u
            step()
            yield before, state.u, state.t, state.steps

    agrees(story, traces=3)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
def test_dicts_are_updated(kind):
    def step(s):
        s["u"] = s["u"] * 0.5
        s["inner"][0], s["inner"][1] = s["inner"][1] + 1, s["inner"][0]
        s["total"] = s.pop("total", 0) + s["u"].sum()
        return s

    def story(jit):
        state, function = kind(), jit(step)
        state.update(u=ones(), inner=[ones(), ones() * 7])
        inner = state["inner"]
        for _ in range(4):
            assert function(state) is state and state["inner"] is inner
            yield state

    agrees(story, traces=2)


def test_one_container_passed_twice_is_one():
    def step(a, b):
        a[0] = a[0] + 1
        return b[0] * 2

    def story(jit):
        a, b, function = [ones()], [ones()], jit(step)
        yield from ((function(*pair), a, b) for pair in [(a, b), (a, a), (b, a), (b, b)])

    agrees(story)


def test_an_argument_that_is_also_captured_is_one():
    def story(jit):
        shared, other = [ones()], [ones()]

        @jit
        def step(a):
            a[0] = a[0] + 1
            return shared[0] * 2

        yield from ((step(a), shared, other) for a in (other, shared, shared, other))

    with pytest.warns(UserWarning, match="also captured"):
        agrees(story)


def test_an_array_that_is_both_passed_and_captured_is_still_replayed():
    def story(jit):
        weight = ones()

        @jit
        def step(w):
            weight[...] += 1
            return w * 2

        yield from (step(w) for w in (weight, ones(), weight, weight[1:], weight))

    agrees(story, traces=3)


def test_results_are_new_objects_at_each_call():
    def story(jit):
        function = jit(lambda x: (Plain(x + 1), State(x * 2), [1], np.zeros(2)))
        for scale in range(3):
            result = function(ones() * scale)
            yield result
            result[2].append(2)
            result[3][0] += 1

    agrees(story, traces=1)


def test_a_closure_cannot_carry_arrays_out():
    with pytest.raises(TypeError, match="a function cannot carry arrays"):
        ag.jit(lambda x: lambda: x)(ones())


SOURCE = """
import config
dt, table, options = 1.0, [1.0, 2.0], {"gain": {"x": 1.0}}
def helper(x): return x * dt
class Model:
    rate = 1.0
    @property
    def scale(self): return self.rate * config.scale
    @staticmethod
    def shift(): return table[-1]
    def __call__(self, x): return [helper(x) * self.scale + self.shift() for _ in "a"][0]
model = Model()
def function(x, offset=table):
    from config import late
    return model(x) * options["gain"]["x"] + offset[0] + late + getattr(model, "extra", 0)
"""


@pytest.mark.parametrize(
    "change",
    [
        "dt = n + 0.5",
        "dt = n",
        "def helper(x, n=n): return x + n",
        "helper.__code__ = eval(f'lambda x: x + {n}').__code__",
        "Model.rate = n",
        "model.rate = n",
        "model.extra = n",
        "model = Model(); model.rate = n",
        "config.scale = n",
        "config.late = n",
        "table[0] = n",
        "table.append(n)",
        "table = [n]",
        "options['gain']['x'] = n",
        "options['gain'] = {'x': n}",
    ],
)
def test_a_change_to_what_the_function_reads_is_seen(change, monkeypatch):
    def story(jit):
        config = types.ModuleType("config")
        config.scale, config.late = 1.0, 0.0
        monkeypatch.setitem(sys.modules, "config", config)
        exec(SOURCE, names := {"__name__": "script"})
        function = jit(names["function"])
        for names["n"] in range(2, 7):
            yield function(ones()), function(ones())
            exec(change, names)

    agrees(story)


def test_what_the_function_does_not_name_causes_no_trace():
    model, traces = Plain(ones()), 0
    model.log = []

    @ag.jit
    def function(x):
        nonlocal traces
        traces += 1
        return x * model.u

    for model.steps in range(5):
        model.log.append(function(ones()))
    assert traces == 1


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, functools.cache, ag.jit])
def test_cells_are_seen_through_wrappers(wrap):
    def story(jit):
        rate, weight = 1.0, ones()
        inner = wrap(lambda: rate) if wrap is not functools.cache else lambda: rate
        function = jit(lambda x: x * inner() + weight)
        for rate in np.linspace(0, 1, 12).tolist():  # noqa: B007
            weight = weight + 1
            yield function(ones())

    agrees(story, traces=1)


def test_a_rebound_array_is_not_kept_alive():
    weight = ones()
    function, first = ag.jit(lambda: weight * 2), weakref.ref(weight)
    for _ in range(3):
        function()
        weight = weight + 1
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("order", "CF")
def test_a_captured_numpy_array_is_seen_to_change(order):
    def story(jit):
        host = np.ones((3, 3), np.float32, order)
        function = jit(lambda x: x * host + host[0, 1])
        for value in (1.0, 2.0, 0.0, -0.0):
            host[0, 1] = value
            yield 1 / function(-ones()), function(ones())

    agrees(story)


def test_data_that_is_only_measured_or_read_only_is_not_compared(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(3.0))
    data, table = np.ones((4, 2)), np.load(tmp_path / "table.npy", mmap_mode="r")
    function = ag.jit(lambda x: x * len(data) + data.shape[1] * table[2])
    assert function(ones()).tolist() == [8, 8, 8]
    assert next(function._traces()).guards._checks == []
    data = np.ones((5, 1))
    assert function(ones()).tolist() == [7, 7, 7]


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Valued:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda v: v, lambda v: v),
        (Frozen, lambda v: v.value),
        (Valued, lambda v: v.value),
        (lambda v: {v: None}, lambda v: next(iter(v))),
        (lambda v: frozenset([(v,)]), lambda v: next(iter(v))[0]),
    ],
)
@pytest.mark.parametrize(
    "values",
    [
        (4, 4.0),
        (1, True),
        (0.0, -0.0),
        (np.float32(0), np.float32(-0.0)),
        (0j, -0j),
        (np.float32(1), np.float64(1)),
        (np.int8(1), 1),
    ],
)
def test_equal_values_do_not_share_a_trace(pack, unpack, values):
    def story(jit):
        function = jit(lambda x, packed: (x * unpack(packed), unpack(packed)))
        yield from (function(ones(ag.int8), pack(value)) for value in (*values, *values))

    agrees(story, traces=2)


def test_equal_objects_share_a_trace_only_if_they_are_alike():
    def story(jit):
        function = jit(lambda x, value: x * len(str(value)))
        for text in ("1.0", "1.00", "1.0"):
            yield (
                function(ones(), decimal.Decimal(text)),
                function(ones(), fractions.Fraction(text)),
            )

    agrees(story, traces=3)


def test_the_default_float_is_part_of_the_key():
    function = ag.jit(lambda x: x / 2)
    for dtype in (ag.float64, ag.float32, ag.float64):
        with ag.set_default_float(dtype):
            assert function(ones(ag.int32)).dtype == dtype


def _assigned(x, t):
    y = x.copy()
    y[1:] = t
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * t,
        lambda x, t: (t - x) / (1 - 0.9**t + 1) + abs(-t) // 2,
        lambda x, t: x * ag.sin(t) + np.exp(-t),
        lambda x, t: ag.where(x > t, t, x) + ag.maximum(x, t) + ag.clip(x, 0, t),
        lambda x, t: ag.full_like(x, t) + ag.asarray(t, device="cpu"),
        lambda x, t: x * ag.exp(1j * t),
        lambda x, t: (x.astype(ag.int16) + t, x.astype(ag.float16) * t, t * 2),
        lambda x, t: x * t if t > 3 else x - max(t, 2),
        lambda x, t: x * isinstance(t, float) + np.float32(2) * t,
        _assigned,
    ],
)
@pytest.mark.parametrize("kind", [float, int, np.float64, np.float32])
def test_a_changing_number_becomes_a_parameter(function, kind):
    def story(jit):
        step = jit(function)
        yield from (step(ones(), kind(value * 0.7)) for value in range(20))

    agrees(story, traces=5)


def test_a_draw_takes_a_changing_number_and_still_checks_it():
    def story(jit):
        generator = ag.random.default_rng(0, device="cpu")
        draw = jit(lambda scale: generator.normal(scale, scale, 3, dtype=ag.float32))
        yield draw(0.25), draw(0.5)
        with pytest.raises(ValueError, match="scale must be 0 or more"):
            draw(-1.0)
        yield from (draw(scale / 3) for scale in range(12))

    agrees(story, traces=2)


def test_parameters_reach_every_backend(device):
    def chain(x, t):
        for _ in range(3):
            x[1:] += x[:-1] * t
        return x

    short, long = ag.jit(lambda x, t: x * t), ag.jit(chain)
    x = ag.arange(8, dtype=ag.float32, device=device)
    results = [(short(x, t), long(x.copy(), t)) for t in np.arange(5.0).tolist()]  # none waits
    for t, (first, second) in enumerate(results):
        np.testing.assert_array_equal(first, np.arange(8) * t)
        np.testing.assert_array_equal(second, chain(np.arange(8), t))
    assert len(list(long._traces())) == 2 and long._last_plan.recordings


def _caught(x, t):
    try:
        return x * (1 / t)
    except ZeroDivisionError:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * math.sin(t),
        lambda x, t: (x, f"{t}"),
        lambda x, t: x[: int(t)] * {t: t}[t],
        lambda x, t: x * (np.arange(3) * t),
        lambda x, t: (x + 1) ** t,
        lambda x, t: x.astype(ag.int8) < t * 50,
        lambda x, t: ag.nn.rms_norm(x, eps=float(t)),
        _caught,
    ],
)
@pytest.mark.parametrize("kind", [float, int])
def test_a_number_whose_value_is_needed_stays_right(function, kind):
    def story(jit):
        step = jit(function)
        yield from (step(ones(), kind(value)) for value in (5, 4, 0, 3, 2, 1, 0, 5, 1))

    agrees(story)


def test_a_function_that_never_repeats_runs_eagerly_and_says_so():
    function = ag.jit(lambda x, t: x * math.sqrt(t))
    with pytest.warns(UserWarning, match="eagerly, since every call needs a new trace") as caught:
        results = [function(ones(), float(t * t)).tolist()[0] for t in range(30)]
    assert results == list(range(30)) and len(caught) == 1 and caught[0].filename == __file__
    assert len(list(function._traces())) <= 8
    for _ in range(40):
        function(ones(), 0.25)
    assert function._misses == 0


def _draws():
    generator, legacy, ours = np.random.default_rng(1), np.random.RandomState(1), random.Random(1)
    np.random.seed(1)
    random.seed(1)
    counter, host, queue, logged = iter(range(99)), np.zeros(1), collections.deque([0]), Plain([])
    return [
        lambda x: x * generator.random(),
        lambda x: x * legacy.rand(),
        lambda x: x * ours.random(),
        lambda x: x * np.random.rand(),
        lambda x: x * random.random(),
        lambda x: x * next(counter),
        lambda x: x * float(host.__iadd__(1)[0]),
        lambda x: queue.append(queue[-1] + 1) or x * queue.popleft(),
        lambda x: logged.u.append(x * len(logged.u)) or logged.u[-1],
    ]


@pytest.mark.parametrize("which", range(9))
def test_host_state_that_a_replay_cannot_advance(which):
    def story(jit):
        function = jit(_draws()[which])
        yield from (function(ones()) for _ in range(4))

    with pytest.warns(UserWarning, match="jit runs .* eagerly, since it"):
        agrees(story)


def test_a_helper_may_fill_a_cache():
    def story(jit):
        cache = {}

        def table(size):
            if size not in cache:
                cache[size] = ag.arange(size, device="cpu")
            return cache[size]

        function = jit(lambda x: x * table(len(x)))
        yield from (function(ones()[:size]) for size in (3, 3, 2, 2, 3, 3))

    agrees(story, traces=3)


def test_a_failed_trace_leaves_no_placeholders_behind():
    state = Plain(ones())

    @ag.jit
    def step(fails):
        state.u = state.u + 1
        if fails:
            raise KeyError

    for _ in range(3):
        step(False)
    with pytest.raises(KeyError):
        step(True)
    assert state.u.tolist() == [4, 4, 4]


def test_compile_runs_nothing():
    state = {"u": ones()}
    step = ag.jit(lambda s: s.update(u=s["u"].__iadd__(1) * 2))
    step.compile(state)
    assert state["u"].tolist() == [1, 1, 1]
    (traced,) = step._traces()
    step(state)
    assert state["u"].tolist() == [4, 4, 4] and list(step._traces()) == [traced]


def test_threads_share_scratch_and_parameters_safely():
    def chain(x, t):
        return (x * t) @ x @ x @ x

    functions, wrong = [ag.jit(chain), ag.jit(chain)], []
    x = ag.eye(16, dtype=ag.float32, device="cpu")

    def work(number):
        for t in range(100 * number, 100 * number + 60):
            if functions[number % 2](x, float(t)).tolist()[3][3] != t:
                wrong.append(t)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [] and all(function._calls == 120 for function in functions)


def test_scalars_stay_values_into_and_out_of_jit():
    @ag.jit
    def bump(x):
        x += 1
        return x

    scalar, array = ones().sum(), ag.asarray(3.0, device="cpu")
    results = [bump(x) for x in (scalar, array, scalar, array)]
    assert (scalar.item(), array.item()) == (3, 5)
    old = new = results[0]
    new += 1
    assert (old.item(), new.item()) == (4, 5)
