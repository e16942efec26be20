"""Gravity between all pairs of bodies: one kernel of our own, and a time step under `jit`.

python examples/n_body.py [bodies]
"""

import sys
import time

import numpy as np

import anygpu as ag
from anygpu.lang import Buffer, Vector, f32, f32x4, global_id, i32, rsqrt

SOFTENING = 0.01  # squared; it keeps close encounters finite
STEPS, DT = 20, 0.005


def pull(accelerations: Buffer[f32], bodies: Buffer[f32], count: i32) -> None:
    """A body is x, y, z and its mass, so that one load fetches it."""
    i = global_id()
    if i < count:
        x, y, z, _ = bodies.load(4 * i, 4)
        total: Vector[float] = f32x4(0.0)
        for j in range(count):
            other = bodies.load(4 * j, 4)
            apart = f32x4(other[0] - x, other[1] - y, other[2] - z, 0.0)
            total += apart * (other[3] * rsqrt(sum(apart * apart) + SOFTENING) ** 3)
        accelerations.store(4 * i, total)


gravity = ag.kernel(pull, checked=False)


@ag.jit
def leapfrog(bodies: ag.Array, velocities: ag.Array, accelerations: ag.Array) -> None:
    bodies += velocities * (DT / 2)
    gravity(accelerations, bodies, len(bodies), threads=len(bodies))
    velocities += accelerations * DT
    bodies += velocities * (DT / 2)


def main(count: int = 16384) -> None:
    ag.set_default_float(ag.float32)
    bodies = ag.random.default_rng(0).standard_normal((count, 4))
    bodies[:, 3] = 1 / count
    velocities, accelerations = ag.zeros((count, 4)), ag.zeros((count, 4))
    start = np.asarray(bodies).astype(np.float64)[:, :3]

    leapfrog(bodies, velocities, accelerations)  # the first call compiles
    apart = start - start[:8, None]
    wanted = (apart * ((apart**2).sum(-1, keepdims=True) + SOFTENING) ** -1.5).mean(axis=1)
    np.testing.assert_allclose(np.asarray(accelerations)[:8, :3], wanted, atol=1e-4)

    began = time.perf_counter()
    for _ in range(STEPS):
        leapfrog(bodies, velocities, accelerations)
    final = np.asarray(velocities)
    seconds = time.perf_counter() - began
    assert abs(final.mean(axis=0)).max() < 1e-4 * abs(final).mean(), "momentum was not conserved"
    print(f"{count} bodies on {bodies.device}: {STEPS * count**2 / seconds:.3g} pairs a second")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
