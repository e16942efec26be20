"""The programs that programs.py times, each written once for any library with NumPy's names.

`xp` is the library. `inputs(n)` describes the arguments, of about n * n numbers or operations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple


class Input(NamedTuple):
    shape: tuple[int, ...]
    low: float | None = None  # uniform from `low` up to `high`; normal if there are none
    high: float | None = None
    dtype: str = "float32"


class Program(NamedTuple):
    name: str
    function: Callable
    inputs: Callable
    limit: float  # NMSE against the peer


PROGRAMS = []


def program(inputs, limit=1e-9):
    def register(function):
        PROGRAMS.append(Program(function.__name__, function, inputs, limit))
        return function

    return register


def normal(*shape, dtype="float32"):
    return Input(shape, dtype=dtype)


@program(lambda n: [normal(2 * n, n)])
def softmax(xp, x):
    weights = xp.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@program(lambda n: [normal(2 * n, n), normal(n), normal(n)])
def layer_norm(xp, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


@program(lambda n: [normal(2 * n, n)])
def standardize_columns(xp, x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


@program(lambda n: [normal(n, n)] * 3 + [Input((n, n), 0, 1)])
def adam(xp, weights, gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient**2
    step = mean / (1 - 0.9**10) / (xp.sqrt(square / (1 - 0.999**10)) + 1e-8)
    return weights - 1e-3 * step, mean, square


def laplacian(xp, u):
    vertical = xp.roll(u, 1, axis=0) + xp.roll(u, -1, axis=0)
    return vertical + xp.roll(u, 1, axis=1) + xp.roll(u, -1, axis=1) - 4 * u


@program(lambda n: [normal(n, n)])
def heat_with_roll(xp, u):
    for _ in range(4):
        u = u + 0.2 * laplacian(xp, u)
    return u


@program(lambda n: [normal(n, n), normal(n, n)])
def wave_with_slices(xp, u, before):
    edged = xp.pad(u, 1)
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    return 2 * u - before + 0.25 * (around - 4 * u)


@program(lambda n: [Input((n // 8, n // 8), 0.5, 1), Input((n // 8, n // 8), 0, 0.25)])
def gray_scott_scan(xp, u, v):
    def step(state, _):
        u, v = state
        reaction = u * v * v
        du = 0.16 * laplacian(xp, u) - reaction + 0.035 * (1 - u)
        return (u + du, v + 0.08 * laplacian(xp, v) + reaction - 0.1 * v), None

    return xp.scan(step, (u, v), None, length=100)[0]


@program(lambda n: [normal(n, 3), Input((n,), 0.5, 1.5)])
def n_body(xp, positions, masses):
    offsets = positions[None, :, :] - positions[:, None, :]
    squares = (offsets**2).sum(axis=-1) + 0.01
    return (offsets * (masses / (squares * xp.sqrt(squares)))[:, :, None]).sum(axis=1)


# A point on the set's edge may escape one step sooner with another rounding.
@program(lambda n: [Input((n // 2,), -2, 1), Input((n // 2,), -1.5, 1.5)], limit=1e-5)
def mandelbrot(xp, real, imaginary):
    c = real[None, :] + 1j * imaginary[:, None]
    z, steps = xp.zeros_like(c), xp.zeros_like(c, dtype=xp.int32)
    for _ in range(20):
        inside = xp.abs(z) <= 2
        z = xp.where(inside, z * z + c, z)
        steps = steps + inside
    return steps


@program(lambda n: [Input((n * n,), 50, 150), Input((n * n,), 50, 150), Input((n * n,), 0.1, 2)])
def black_scholes(xp, spot, strike, years):
    rate, spread = 0.03, 0.25 * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + rate * years) / spread + spread / 2
    first, second = (0.5 + 0.5 * xp.erf(d / math.sqrt(2)) for d in (d1, d1 - spread))
    discounted = strike * xp.exp(-rate * years)
    call = spot * first - discounted * second
    return call, call - spot + discounted


@program(lambda n: [normal(16 * n, max(1, n // 16))], limit=1e-8)
def asian_option(xp, shocks):
    prices = 100 * xp.exp(xp.cumsum(0.0001 + 0.01 * shocks, axis=1))
    return xp.maximum(prices.mean(axis=1) - 100, 0).mean()


# A point between two centres may go to either.
@program(lambda n: [normal(n * n // 64, 16), normal(32, 16)], limit=1e-5)
def k_means(xp, points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
    members = (distances == distances.min(axis=1, keepdims=True)).astype(points.dtype)
    return members.T @ points / xp.maximum(members.sum(axis=0), 1)[:, None]


@program(lambda n: [normal(16 * n, n // 8), Input((16 * n,), 0, 1), normal(n // 8)])
def logistic_regression(xp, x, labels, weights):
    for _ in range(3):
        errors = 1 / (1 + xp.exp(-(x @ weights))) - labels
        weights = weights - 0.5 * (x.T @ errors) / len(x)
    return weights


@program(lambda n: [normal(n, n // 4), normal(n // 4, n), normal(n), normal(n, 10), normal(n, 10)])
def perceptron_step(xp, x, first, bias, second, targets):
    hidden = xp.tanh(x @ first * 0.03 + bias)
    errors = (hidden @ second - targets) / len(x)
    back = errors @ second.T * (1 - hidden**2)
    return first - x.T @ back * 0.03, bias - back.sum(axis=0), second - hidden.T @ errors


@program(lambda n: [normal(2 * n, n), Input((2 * n,), 0, n, "int32")])
def cross_entropy(xp, logits, labels):
    peak = logits.max(axis=1, keepdims=True)
    total = xp.log(xp.exp(logits - peak).sum(axis=1, keepdims=True)) + peak
    return (total - xp.take_along_axis(logits, labels[:, None], axis=1)).mean()


@program(lambda n: [normal(n * n // 4), Input((n * n // 4, 6), 0, n * n // 4, "int32")])
def mesh_smoothing(xp, values, neighbours):
    return 0.5 * values + 0.5 * values[neighbours].mean(axis=1)


@program(lambda n: [normal(n // 2, n // 2)])
def conjugate_gradients(xp, b):
    x, residual, direction, norm = xp.zeros_like(b), b, b, (b * b).sum()
    for _ in range(5):
        product = 0.1 * direction - laplacian(xp, direction)
        length = norm / (direction * product).sum()
        x, residual = x + length * direction, residual - length * product
        before, norm = norm, (residual * residual).sum()
        direction = residual + norm / before * direction
    return x


@program(lambda n: [normal(n // 2, n // 2), Input((n // 2, n // 4 + 1), 0, 1)])
def spectral_filter(xp, u, gains):
    return xp.fft.irfft2(xp.fft.rfft2(u) * gains)


@program(lambda n: [normal(n // 2, n // 2, dtype="float64")] * 2, limit=1e-24)
def float64_matmul(xp, a, b):
    return a @ b
