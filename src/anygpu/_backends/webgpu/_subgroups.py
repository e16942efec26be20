"""Measures a device's subgroups, since WebGPU promises neither their width nor their order."""

import numpy as np

from anygpu._errors import DeviceError, DeviceLostError
from anygpu._runtime.backend import Driver, Launch, Span
from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op, Type

_WORKGROUP = 128  # the widest subgroup that there is


def _probe() -> ir.Kernel:
    """Each invocation stores the size of its subgroup, and its place there counted from 1."""
    out = ir.Memory(0, ir.Space.BUFFER, "out", written=True, widest=2)
    index, start, width, place = (ir.Value(number, Type.I32) for number in range(4))
    one = ir.Constant(1, Type.I32)
    body: ir.Block = [
        ir.Compute(index, Op.LOCAL_INDEX, ()),
        ir.Compute(start, Op.ADD, (index, index)),
        ir.Compute(width, Op.SUBGROUP_SUM, (one,)),
        ir.Compute(place, Op.SUBGROUP_PREFIX_SUM, (one,)),
        ir.Store(out, Type.I32, start, (width, place)),
    ]
    return ir.Kernel("subgroup_width", _WORKGROUP, buffers=[out], body=body)


def measure_width(driver: Driver) -> int:
    """The width, if subgroups are full and hold neighbouring local indices in order; else 0."""
    kernel = _probe()
    span = Span(driver.allocate(8 * _WORKGROUP), 0, 8 * _WORKGROUP)
    try:
        program = driver.load(kernel, driver.translate(kernel))
        driver.dispatch(Launch(program, (span,), b"", (1, 1, 1), True))
        (data,) = driver.download([span])()
    except DeviceLostError:
        raise
    except DeviceError:
        return 0  # its shader compiler has no subgroups after all
    finally:
        driver.free(span.allocation)
    widths, places = data.view(np.int32).reshape(-1, 2).T
    width = int(widths[0])
    if width < 4 or np.any(widths != width):
        return 0
    return width if np.array_equal(places, np.arange(_WORKGROUP) % width + 1) else 0
