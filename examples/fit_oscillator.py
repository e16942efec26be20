"""Recover a pendulum's length and friction from noisy angles, by differentiating its integrator.

python examples/fit_oscillator.py [pendulums]
"""

import sys

import anygpu as ag

GRAVITY, STEP, STEPS = 9.81, 0.1, 12
TRUE = {"length": 1.3, "friction": 0.4}


def swing(parameters: dict[str, ag.Array], start: ag.Array) -> ag.Array:
    """The angle of each pendulum after each step."""

    def advance(state: tuple[ag.Array, ag.Array], _: None) -> tuple:
        angle, speed = state
        pull = GRAVITY / parameters["length"] * ag.sin(angle) + parameters["friction"] * speed
        speed = speed - STEP * pull
        return (angle + STEP * speed, speed), angle + STEP * speed

    return ag.scan(advance, (start, ag.zeros_like(start)), length=STEPS)[1]


def main(count: int = 10_000) -> None:
    rng = ag.random.default_rng(0)
    start = rng.uniform(-2, 2, count, dtype=ag.float32)
    measured = swing({name: ag.asarray(value, ag.float32) for name, value in TRUE.items()}, start)
    measured += rng.normal(0, 0.02, measured.shape, dtype=ag.float32)

    guess = {"length": ag.asarray(1.0, ag.float32), "friction": ag.asarray(0.1, ag.float32)}
    optimizer = ag.optim.Adam(guess, lr=0.03)
    slope = ag.jit(ag.grad(lambda guess: ag.nn.mse_loss(swing(guess, start), measured)))
    for _ in range(150):
        optimizer.step(slope(guess))

    found = {name: round(float(value), 3) for name, value in guess.items()}
    assert all(abs(found[name] - TRUE[name]) < 0.02 for name in TRUE), found
    print(f"{count} pendulums on {start.device}: {found}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
