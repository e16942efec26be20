"""Random draws. Plain ones are compared number by number; those that reject, by their moments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu import random
from anygpu._checks.case import Case, Draw, Tier
from anygpu._integers import ceil_div

SEED = 2011
_SAMPLES = 1 << 16


def host_philox(counter: list[Any], key: list[int]) -> NDArray[np.uint64]:
    """Philox 4x32-10, with a block's words along the last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for turn in range(10):
        left, right = (key[0] + turn * 0x9E3779B9) % 2**32, (key[1] + turn * 0xBB67AE85) % 2**32
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ left, q % 2**32, p >> 32 ^ d ^ right, p % 2**32
    return np.stack([a, b, c, d], axis=-1)


def host_words(count: int, draw: int = 0, seed: int = SEED, start: int = 0) -> NDArray[np.uint64]:
    """The words of a generator's draw, from block `start` on."""
    *key, low, high = np.random.SeedSequence(seed).generate_state(4).tolist()
    high, low = divmod((low + (high << 32) + draw) % 2**64, 2**32)
    return host_philox([start + np.arange(ceil_div(count, 4)), 0, low, high], key).reshape(-1)[
        :count
    ]


def host_normals(count: int, draw: int = 0, seed: int = SEED, start: int = 0) -> NDArray[Any]:
    first, second = host_words(count + count % 2, draw, seed, start).reshape(-1, 2).T
    radius, angle = np.sqrt(-2 * np.log((first + 0.5) / 2**32)), second * (2 * np.pi / 2**32)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1).reshape(-1)[:count]


def _rng(x: Any) -> random.Generator:
    return random.default_rng(SEED, device=x.device)


def _words(x: Any, draw: int = 0) -> NDArray[Any]:
    return host_words(x.size, draw).reshape(x.shape)


def _units(x: Any, draw: int = 0) -> NDArray[Any]:
    return np.asarray((_words(x, draw) >> 8) / 2**24)


def _exponentials(x: Any) -> NDArray[Any]:
    return np.asarray(-np.log((_words(x) + 0.5) / 2**32))


def _order(length: int) -> NDArray[Any]:
    first, second = (np.argsort(host_words(length, draw), kind="stable") for draw in (0, 1))
    return first[second]


def _two_draws(x: Any) -> Any:
    rng = _rng(x)
    return x * rng.random(x.shape) + rng.standard_normal(x.shape)


def _halton(x: Any) -> Any:
    bases, numbers = np.array([2, 3, 5, 7, 11]), 1000 + np.arange(len(x))[:, None]
    return np.array([numbers // bases**i % bases / bases ** (i + 1) for i in range(11)]).sum(axis=0)


def _sobol(x: Any) -> Any:
    """The first two dimensions have the identity and Pascal's triangle as their matrices."""
    numbers = 1000 + np.arange(len(x))[:, None]
    bits, places = (numbers ^ numbers >> 1) >> np.arange(11) & 1, np.arange(11)
    pascal = places[:, None] & places == places
    return np.stack([bits, bits @ pascal % 2], axis=1) @ 0.5 ** (places + 1)


def _exact(
    name: str, call: Callable[..., Any], reference: Callable[..., Any], **options: Any
) -> Case:
    def inputs(d: Draw) -> list[Any]:
        return [d.uniform(0.1, 0.9, 37, 12)]

    variant = options.pop("variant", "a Philox stream")
    return Case(name, variant, inputs, call, reference, **{"tier": Tier.FULL, **options})


def _moments(name: str, given: list[list[float]], mean: Any, variance: Any, tier: Tier) -> Case:
    """The standardised draws have mean 0 and variance 1, for each column of parameters."""
    parameters = [np.array(row, np.int32 if type(row[0]) is int else np.float32) for row in given]
    wide = [row.astype(np.float64) for row in parameters]
    centre, spread = mean(*wide).astype(np.float32), np.sqrt(variance(*wide)).astype(np.float32)

    def call(centre: Any, spread: Any, *arrays: Any) -> Any:
        z = (getattr(_rng(centre), name)(*arrays, (_SAMPLES, len(centre))) - centre) / spread
        return 1 + z.mean(axis=0), (z * z).mean(axis=0)

    return Case(
        name,
        "mean and variance",
        lambda d: [centre, spread, *parameters],
        call,
        lambda centre, *_: (np.ones_like(centre),) * 2,
        limit=5e-4,  # with a kurtosis up to 10, sampling alone gives about 1e-4
        tier=tier,
    )


_moments_in_full = partial(_moments, tier=Tier.FULL)

CASES = [
    _exact("random", lambda x: _rng(x).random(x.shape), _units, limit=0),
    _exact("uniform", lambda x: _rng(x).uniform(x, 2), lambda x: x + (2 - x) * _units(x)),
    _exact(
        "normal",
        lambda x: _rng(x).normal(x, 2.0),
        lambda x: x + 2 * host_normals(x.size).reshape(x.shape),
        tier=Tier.DEFAULT,
    ),
    _exact("exponential", lambda x: _rng(x).exponential(x), lambda x: x * _exponentials(x)),
    _exact(
        "laplace",
        lambda x: _rng(x).laplace(x),
        lambda x: x + np.where(_words(x) & 1, -1, 1) * _exponentials(x),
    ),
    _exact("bernoulli", lambda x: _rng(x).bernoulli(x), lambda x: _words(x) < x * 2**32, limit=0),
    _exact(
        "integers",
        lambda x: _rng(x).integers(-3, 4, x.shape),
        lambda x: (_words(x) * 7 >> 32).astype(np.int64) - 3,
        limit=0,
    ),
    _exact("permutation", lambda x: _rng(x).permutation(x), lambda x: x[_order(len(x))], limit=0),
    _exact(
        "fusion",
        _two_draws,
        lambda x: x * _units(x) + host_normals(x.size, 1).reshape(x.shape),
        variant="seeding, two random draws and elementwise work",
        launches=3,
    ),
    _exact(
        "sobol",
        lambda x: random.sobol(len(x), 2, skip=1000, device=x.device),
        _sobol,
        variant="skipped",
        limit=0,
    ),
    _exact(
        "halton",
        lambda x: random.halton(len(x), 5, skip=1000, device=x.device),
        _halton,
        variant="skipped",
    ),
    _moments_in_full(
        "gamma", [[0.9, 1.0, 7.0, 1e8], [1.0, 2.0, 0.5, 1.0]], np.multiply, lambda k, s: k * s * s
    ),
    _moments_in_full(
        "beta",
        [[0.01, 0.5, 3.0, 1e6], [0.02, 0.5, 9.0, 2e6]],
        lambda a, b: a / (a + b),
        lambda a, b: a * b / (a + b) ** 2 / (a + b + 1),
    ),
    _moments_in_full("poisson", [[0.3, 9.9, 10.0, 1e7]], lambda lam: lam, lambda lam: lam),
    _moments_in_full(
        "binomial",
        [[1, 19, 40, 10**7], [0.3, 0.5, 0.7, 0.25]],
        np.multiply,
        lambda n, p: n * p * (1 - p),
    ),
]
