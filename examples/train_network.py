"""Train a small convolutional network to tell which way noisy stripes run.

python examples/train_network.py [images in a batch]
"""

import math
import sys

import anygpu as ag
from anygpu import nn

SIDE, DIRECTIONS, FILTERS = 12, 4, 8


def stripes(rng: ag.random.Generator, count: int) -> tuple[ag.Array, ag.Array]:
    labels = rng.integers(DIRECTIONS, size=count, dtype=ag.int32)
    angles = labels.astype(ag.float32)[:, None, None, None] * (math.pi / DIRECTIONS)
    places = ag.arange(SIDE, dtype=ag.float32)
    along = places * ag.cos(angles) + places[:, None] * ag.sin(angles)
    waves = ag.sin(1.5 * along + rng.uniform(0, math.tau, angles.shape, dtype=ag.float32))
    return waves + rng.normal(0, 0.5, waves.shape, dtype=ag.float32), labels


def logits(parameters: dict[str, ag.Array], images: ag.Array) -> ag.Array:
    features = nn.relu(nn.conv2d(images, parameters["filters"])).mean(axis=(2, 3))
    return nn.linear(features, parameters["weight"], parameters["bias"])


def main(batch: int = 256) -> None:
    rng = ag.random.default_rng(0)
    shapes = {"filters": (FILTERS, 1, 3, 3), "weight": (DIRECTIONS, FILTERS), "bias": (DIRECTIONS,)}
    parameters = {
        name: rng.normal(0, 0.3, shape, dtype=ag.float32) for name, shape in shapes.items()
    }
    optimizer = ag.optim.AdamW(parameters, lr=0.05)

    @ag.jit
    def step() -> ag.Array:
        """Each replay draws new images, and gives the share that the network had right."""
        images, labels = stripes(rng, batch)

        def loss(parameters: dict[str, ag.Array]) -> tuple[ag.Array, ag.Array]:
            scores = logits(parameters, images)
            return nn.cross_entropy(scores, labels), scores

        gradients, scores = ag.grad(loss, has_aux=True)(parameters)
        optimizer.step(gradients)
        return (scores.argmax(axis=1) == labels).mean(dtype=ag.float32)

    accuracy = sum(map(float, [step() for _ in range(60)][-10:])) / 10
    assert accuracy > 0.9, accuracy
    print(f"{accuracy:.0%} right on {rng.device}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
