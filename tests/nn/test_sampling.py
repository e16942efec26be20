import numpy as np
import pytest

import anygpu as ag
from anygpu.nn._sampling import NO_TOKEN, sample
from anygpu.nn._sampling_settings import COUNTER, sampling_settings


def draw(logits, device, count=1, **options):
    """`count` draws from one row, or one from each of several."""
    rows = np.asarray(logits, np.float32)
    rows = np.tile(rows, (count, 1)) if rows.ndim == 1 else rows
    settings = np.tile(sampling_settings(**{"seed": 0, **options}), (len(rows), 1))
    settings[:, COUNTER] = np.arange(len(rows))
    return np.asarray(sample(ag.asarray(rows, device=device), ag.asarray(settings, device=device)))


def probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    logits = np.asarray(logits, np.float32).astype(np.float64)
    weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.sort(logits)[-top_k]] = 0
    order = np.argsort(-logits)
    totals = np.concatenate([[0], np.cumsum(weights[order])])
    likelier = totals[np.searchsorted(-logits[order], -logits)]
    weights[(likelier >= top_p * totals[-1]) & (likelier > 0)] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def assert_drawn_from(tokens, chances):
    """A chi-squared test at five deviations, over runs of tokens that are about equally likely."""
    counts = np.bincount(tokens, minlength=len(chances))
    assert not counts[chances == 0].any()
    order = np.argsort(-chances)[: np.count_nonzero(chances)]
    runs = ((np.cumsum(chances[order]) - chances[order]) * len(tokens) / 25).astype(int)
    expected = np.bincount(runs, chances[order] * len(tokens))
    seen = np.bincount(runs, counts[order])[expected > 0]
    expected = expected[expected > 0]
    freedom = len(expected)
    assert ((seen - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


def draws_for(device):
    return 8000 if device.name == "cpu" else 600


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 3.0, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.5, "min_p": 0.2},
        pytest.param(
            {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.02}, marks=pytest.mark.smoke
        ),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(device, options):
    logits = np.random.default_rng(1).normal(0, 2, 777)
    tokens = draw(logits, device, draws_for(device), **options)
    chances = probabilities(logits, **options)
    assert_drawn_from(tokens, chances)
    assert np.bincount(tokens, minlength=777)[chances > 20 / len(tokens)].all()


def test_the_test_notices_a_wrong_temperature():
    logits = np.random.default_rng(1).normal(0, 2, 777)
    with pytest.raises(AssertionError):
        assert_drawn_from(draw(logits, "cpu", 8000, temperature=1.1), probabilities(logits, 1.0))


def test_a_long_tail_gets_its_share():
    logits = np.full(262_144, -13.0)
    logits[123_456] = 0
    tokens = np.concatenate([draw(logits, "cpu", 50, temperature=1, seed=s) for s in range(12)])
    share = 1 - probabilities(logits, 1.0)[123_456]
    tail = tokens[tokens != 123_456]
    assert abs(len(tail) - 600 * share) < 4 * (600 * share * (1 - share)) ** 0.5
    assert_drawn_from(tail * 8 // len(logits), np.full(8, 1 / 8))


@pytest.mark.parametrize("length", [1, 31, 33, 1000, 49_152, 262_145])
def test_random_settings_never_draw_an_excluded_token(device, length):
    random = np.random.default_rng(length)
    for _ in range(6):
        logits = random.normal(random.normal(0, 20), random.choice([0.01, 1, 300]), length)
        logits[random.random(length) < random.choice([0, 0.9])] = -np.inf
        logits[random.integers(length)] = 0
        options = {
            "temperature": random.choice([1e-3, 0.7, 50]),
            "top_k": random.choice([0, 1, 3, 2000]),
            "top_p": random.choice([0, 0.01, 0.9, 1]),
            "min_p": random.choice([0, 0.5, 1]),
        }
        tokens = draw(logits, device, 3, **options)
        assert probabilities(logits, **options)[tokens].all(), options


@pytest.mark.smoke
def test_temperature_zero_takes_the_first_of_the_greatest(device):
    logits = np.random.default_rng(2).integers(-50, 50, (5, 5000)).astype(np.float32)
    logits[0, -1] = 60
    assert draw(logits, device).tolist() == logits.argmax(1).tolist()


def test_filters_keep_equal_logits_together(device):
    logits = [1, 5, 4, 0, 4, 4]
    assert set(draw(logits, device, 200, temperature=9, top_k=2)) == {1, 2, 4, 5}
    assert set(draw(logits, device, 200, temperature=9, top_p=0.3)) == {1, 2, 4, 5}


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_no_distribution_give_no_token(device, temperature):
    logits = np.zeros((4, 300))
    logits[0, 299], logits[1, 7], logits[2], logits[3, 5] = np.nan, np.inf, -np.inf, 99
    assert draw(logits, device, temperature=temperature).tolist() == [NO_TOKEN] * 3 + [5]


def test_a_seed_gives_the_same_draws_on_every_device(device):
    logits = np.random.default_rng(3).normal(size=3000)
    first = draw(logits, device, 40, temperature=1, top_p=0.9, seed=2**63 + 5)
    assert (first == draw(logits, "cpu", 40, temperature=1, top_p=0.9, seed=2**63 + 5)).all()
    for seed in (5, 2**63 + 6, None):
        assert (first == draw(logits, device, 40, temperature=1, top_p=0.9, seed=seed)).sum() < 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("top_k", -1),
        ("top_p", 1.5),
        ("min_p", np.nan),
        ("seed", -1),
        ("seed", 2**64),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        sampling_settings(**{name: value})
