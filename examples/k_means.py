"""k-means clustering in plain array code, started from far-apart points.

python examples/k_means.py [points]
"""

import sys

import numpy as np

import anygpu as ag

CLUSTERS, FEATURES, ROUNDS = 8, 32, 10


def far_apart(points: ag.Array) -> ag.Array:
    """Each new centre is the point farthest from those before it."""
    centres, nearest = [points[:1]], ag.full(len(points), np.inf)
    while len(centres) < CLUSTERS:
        nearest = ag.minimum(nearest, ((points - centres[-1]) ** 2).sum(axis=1))
        centres.append(points[nearest.argmax(keepdims=True)])
    return ag.concat(centres)


@ag.jit
def improve(points: ag.Array, centres: ag.Array) -> ag.Array:
    # The squared distance, less the point's own length, which is the same for every centre.
    labels = ((centres * centres).sum(axis=1) - 2 * (points @ centres.T)).argmin(axis=1)
    members = (labels == ag.arange(CLUSTERS)[:, None]).astype(ag.float32)
    return members @ points / ag.maximum(members.sum(axis=1, keepdims=True), 1)


def main(count: int = 500_000) -> None:
    ag.set_default_float(ag.float32)
    rng = ag.random.default_rng(0)
    truth = rng.normal(0, 5, (CLUSTERS, FEATURES))
    points = rng.normal(rng.choice(truth, count))

    centres = far_apart(points)
    for _ in range(ROUNDS):
        centres = improve(points, centres)

    distances = np.linalg.norm(np.asarray(truth)[:, None] - np.asarray(centres), axis=-1)
    worst, expected = distances.min(axis=1).max(), (FEATURES * CLUSTERS / count) ** 0.5
    assert worst < 2 * expected, "a cluster was missed"
    print(f"{count} points on {points.device}: every true centre was found to within {worst:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
