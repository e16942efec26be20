"""The price of a European call by Monte Carlo, beside Black and Scholes's formula.

python examples/option_pricing.py [paths in a batch]
"""

import math
import sys
from statistics import NormalDist, fmean, stdev

import anygpu as ag

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.03, 0.25, 1.0
BATCHES = 32

DRIFT, SPREAD = (RATE - VOLATILITY**2 / 2) * YEARS, VOLATILITY * math.sqrt(YEARS)
DISCOUNT = math.exp(-RATE * YEARS)


@ag.jit
def estimate(rng: ag.random.Generator, paths: int) -> ag.Array:
    """Every call draws new paths, in the same launch that computes their payoffs."""
    final = SPOT * ag.exp(rng.normal(DRIFT, SPREAD, paths, dtype=ag.float32))
    return ag.maximum(final - STRIKE, 0).mean() * DISCOUNT


def formula() -> float:
    d2, cdf = (math.log(SPOT / STRIKE) + DRIFT) / SPREAD, NormalDist().cdf
    return SPOT * cdf(d2 + SPREAD) - STRIKE * DISCOUNT * cdf(d2)


def main(paths: int = 10_000_000) -> None:
    rng = ag.random.default_rng(0)
    queued = [estimate(rng, paths) for _ in range(BATCHES)]
    prices = [float(price) for price in queued]
    price, error = fmean(prices), stdev(prices) / math.sqrt(BATCHES)
    assert abs(price - formula()) < 4 * error, "the estimate is too far from the formula"
    print(f"{BATCHES * paths} paths on {rng.device}: {price:.4f} +- {error:.4f}")
    print(f"the formula gives {formula():.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
