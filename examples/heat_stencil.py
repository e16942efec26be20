"""Heat spreading over a square plate with cold edges: a five-point stencil, written with slices.

python examples/heat_stencil.py [points along a side]
"""

import sys
import time

import numpy as np

import anygpu as ag

RATE, STEPS = 0.2, 200


def diffuse(new: ag.Array, old: ag.Array) -> None:
    around = old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]
    new[1:-1, 1:-1] = (1 - 4 * RATE) * old[1:-1, 1:-1] + RATE * around


@ag.jit
def two_steps(plate: ag.Array, spare: ag.Array) -> None:
    """`jit` makes one launch of each step."""
    diffuse(spare, plate)
    diffuse(plate, spare)


def main(side: int = 2048) -> None:
    # A product of sines keeps its shape, and shrinks by a known factor at each step.
    angle = np.pi * max(1, side // 32) / (side - 1)
    wave = np.sin(angle * np.arange(side))
    start, factor = np.outer(wave, wave), 1 - 4 * RATE * (1 - np.cos(angle))
    plate = ag.asarray(start, dtype=ag.float32)
    spare = ag.zeros_like(plate)

    two_steps(plate, spare)  # the first call compiles
    ag.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS // 2):
        two_steps(plate, spare)
    ag.synchronize()
    seconds = time.perf_counter() - began

    np.testing.assert_allclose(np.asarray(plate), start * factor ** (STEPS + 2), atol=2e-5)
    print(f"{side} x {side} on {plate.device}: {STEPS * side**2 / seconds:.3g} updates a second")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
