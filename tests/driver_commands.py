"""Drives a backend through its protocol alone, with no runtime above it."""

import numpy as np
import pytest

import anygpu as ag
from anygpu._runtime.backend import Launch, Span
from anygpu._runtime.discovery import get_device
from anygpu.lang import _ir as ir

WORDS = 64
BYTES = 4 * WORDS


def find_device(name):
    try:
        return get_device(name)
    except ag.DeviceError as error:
        pytest.skip(str(error))


def open_driver(name):
    device = find_device(name)
    return device.adapter.open(device._options)


def load_step(driver, scalars=1):
    """`out[i] = 3 * x[i] + sum(scalars)`, whose result shows the order of its launches."""
    out = ir.Memory(0, ir.Space.BUFFER, "out", written=True)
    x = ir.Memory(1, ir.Space.BUFFER, "x", read=True)
    i = ir.Value(0, ir.Type.I32)
    loaded, total, *addends = (ir.Value(1 + k, ir.Type.U32) for k in range(2 + scalars))
    body = [
        ir.Compute(i, ir.Op.LOCAL_INDEX, ()),
        ir.Load((loaded,), x, ir.Type.U32, i),
        ir.Compute(total, ir.Op.MUL, (loaded, ir.Constant(3, ir.Type.U32))),
    ]
    for addend in addends:
        body.append(
            ir.Compute(ir.Value(addend.id + scalars, total.type), ir.Op.ADD, (total, addend))
        )
        total = body[-1].result
    body.append(ir.Store(out, ir.Type.U32, i, (total,)))
    kernel = ir.Kernel("step", WORDS, buffers=[out, x], scalars=addends, body=body)
    program = driver.load(kernel, driver.translate(kernel))
    return lambda out, x, addend, barrier=True, groups=1: Launch(
        program, (out, x), np.full(scalars, addend, "uint32").tobytes(), (groups, 1, 1), barrier
    )


def zeroed_spans(driver, count):
    allocation = driver.allocate(count * BYTES)
    driver.upload(Span(allocation, 0, count * BYTES), np.zeros(count * BYTES, "uint8"))
    return [Span(allocation, k * BYTES, BYTES) for k in range(count)]


def read_words(driver, spans):
    return np.stack(driver.download(spans)()).view("uint32")


def check_random_commands(driver, seed, scalars, turns):
    """Transfers, launches and replays over two allocations, against a model on the host."""
    rng = np.random.default_rng(seed)
    step, spans = load_step(driver, scalars), zeroed_spans(driver, 4) + zeroed_spans(driver, 2)
    model, reads = np.zeros((6, WORDS), "uint32"), []
    recorded = [(0, 1, 5), (4, 0, 6), (2, 2, 7), (3, 4, 8)]
    recording = driver.record([step(spans[a], spans[b], addend) for a, b, addend in recorded])
    for turn in range(turns):
        a, b = rng.permutation(6)[:2]
        # Some stretches have no transfer, so that launches alone fill a submission.
        match 2 if turn % 400 < 150 else rng.choice(6, p=[0.2, 0.2, 0.3, 0.2, 0.08, 0.02]):
            case 0:
                model[a] = data = rng.integers(0, 2**32, WORDS, "uint32")
                driver.upload(spans[a], data.view("uint8"))
                data[:] = 0
            case 1:
                model[a] = model[b]
                driver.copy(spans[a], spans[b])
            case 2:
                model[a] = 3 * model[b] + scalars * turn
                driver.dispatch(step(spans[a], spans[b], turn))
            case 3:
                for out, x, addend in recorded:
                    model[out] = 3 * model[x] + scalars * addend
                driver.replay(recording)
            case 4:
                reads.append((driver.download([spans[a], spans[b]]), model[[a, b]]))
            case 5:
                driver.synchronize()
    reads.append((driver.download(spans), model))
    for position in rng.permutation(len(reads)):
        wait, expected = reads[position]
        np.testing.assert_array_equal(np.stack(wait()).view("uint32"), expected)
    driver.discard(recording)
    for span in spans[3:5]:
        driver.free(span.allocation)
