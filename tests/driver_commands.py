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
    """`out[i] = 3 * x[i] + the last scalar`, whose result shows the order of its launches."""
    out = ir.Memory(0, ir.Space.BUFFER, "out", written=True)
    x = ir.Memory(1, ir.Space.BUFFER, "x", read=True)
    i = ir.Value(0, ir.Type.I32)
    loaded, tripled, total, *addends = (ir.Value(1 + k, ir.Type.U32) for k in range(3 + scalars))
    body = [
        ir.Compute(i, ir.Op.LOCAL_INDEX, ()),
        ir.Load((loaded,), x, ir.Type.U32, i),
        ir.Compute(tripled, ir.Op.MUL, (loaded, ir.Constant(3, ir.Type.U32))),
        ir.Compute(total, ir.Op.ADD, (tripled, addends[-1])),
        ir.Store(out, ir.Type.U32, i, (total,)),
    ]
    kernel = ir.Kernel("step", WORDS, buffers=[out, x], scalars=addends, body=body)
    program = driver.load(kernel, driver.translate(kernel))
    return lambda out, x, addend: Launch(
        program, (out, x), np.uint32([0] * (scalars - 1) + [addend]).tobytes(), (1, 1, 1), True
    )


def zeroed_spans(driver, count):
    allocation = driver.allocate(count * BYTES)
    driver.upload(Span(allocation, 0, count * BYTES), np.zeros(count * BYTES, "uint8"))
    return [Span(allocation, k * BYTES, BYTES) for k in range(count)]


def read_words(driver, spans):
    return np.stack(driver.download(spans)()).view("uint32")
