"""Changing the rate of a signal."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.operands import beside
from anygpu._ops.rows import row_writer
from anygpu._runtime.launcher import MAX_ELEMENTS, Kernel
from anygpu.lang import Const, Vector, global_id, i32
from anygpu.scipy._arguments import as_floats, one_of, reader_as, refuse, scipys
from anygpu.scipy.ndimage._stencil import table
from anygpu.scipy.signal._recursive import sosfilt, sosfiltfilt


@Kernel
def _polyphase(
    out: Writer,
    x: Reader,
    h: Reader,
    dtype: Const[DType],
    up: i32,
    down: i32,
    rows: i32,
    length: i32,
    taps: i32,
    count: i32,
) -> None:
    """Only the taps that meet a sample, rather than a zero between samples, are summed."""
    place, row = global_id(0), global_id(1)
    if (place < count) & (row < rows):
        part = place % up * down  # `place * down` could overflow
        phase, newest = part % up, place // up * down + part // up
        total = dtypes.ELEMENT[dtype](0)
        for k in range(max(newest - length + 1, 0), min(newest, (taps - 1 - phase) // up) + 1):
            total = total + h.load(0, phase + k * up)[0] * x.load(row, newest - k)[0]
        out.store(row, place, Vector([total]))


def _factors(name: str, up: int, down: int) -> tuple[int, int]:
    if up != int(up) or down != int(down) or min(up, down) < 1 or up * down > MAX_ELEMENTS:
        raise ValueError(
            f"{name} takes whole factors from 1 with a product below 2**31, not {up} and {down}"
        )
    return int(up), int(down)


def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: float = 0,
) -> Array:
    """Zeros put between the samples, a filter, and then every `down`th value."""
    refuse("upfirdn", mode=mode != "constant", cval=cval != 0)
    (up, down), rows = _factors("upfirdn", up, down), ag.moveaxis(as_floats(x), axis, -1)
    taps, length = beside("upfirdn", rows, h), rows.shape[-1]
    if taps.ndim != 1 or not taps.size or not length:
        raise ValueError(f"upfirdn cannot filter {length} samples with taps of shape {taps.shape}")
    dtype, count = (
        dtypes.promote(rows.dtype, taps.dtype),
        ((length - 1) * up + taps.size - 1) // down + 1,
    )
    result, many = allocate((*rows.shape[:-1], count), dtype, rows.device), rows.size // length
    if many:
        job = (
            reader_as(rows, dtype),
            reader_as(taps, dtype),
            dtype,
            up,
            down,
            many,
            length,
            taps.size,
            count,
        )
        work = 8 * result.size * ceil_div(taps.size, up)
        launch(_polyphase(row_writer(result), *job, threads=(count, many), work=work))
    return ag.moveaxis(result, -1, axis)


def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
) -> Array:
    """The signal at `up / down` times its rate, through a low-pass filter."""
    refuse("resample_poly", padtype=padtype != "constant", cval=bool(cval))
    (up, down), rows = _factors("resample_poly", up, down), ag.moveaxis(as_floats(x), axis, -1)
    up, down = up // math.gcd(up, down), down // math.gcd(up, down)
    if up == down:
        return ag.array(x)
    if isinstance(window, list | np.ndarray | Array):
        taps = beside("resample_poly", rows, window)
    else:
        design = scipys("signal").firwin(20 * max(up, down) + 1, 1 / max(up, down), window=window)
        taps = table(design, dtypes.real_of(rows.dtype), rows.device)
    delay, count = (taps.size - 1) // 2, ceil_div(rows.shape[-1] * up, down)
    first = ceil_div(delay, down)  # zeros before the taps make the delay whole outputs
    full = upfirdn(ag.pad(taps * up, (first * down - delay, up + down)), rows, up, down)
    return ag.moveaxis(full[..., first : first + count], -1, axis)


def decimate(
    x: Any,
    q: int,
    n: int | None = None,
    ftype: str = "iir",
    axis: int = -1,
    zero_phase: bool = True,
) -> Array:
    """Every `q`th sample, after a low-pass filter."""
    one_of("decimate", "ftype", ftype, ("iir", "fir"))
    rows, design = ag.moveaxis(as_floats(x), axis, -1), scipys("signal")
    dtype = dtypes.real_of(rows.dtype)
    if ftype == "iir":
        sos = design.cheby1(8 if n is None else n, 0.05, 0.8 / q, output="sos").astype(dtype)
        result = (sosfiltfilt if zero_phase else sosfilt)(sos, rows)[..., ::q]
    else:
        taps = design.firwin((20 * q if n is None else n) + 1, 1 / q).astype(dtype)
        result = resample_poly(rows, 1, q, -1, taps) if zero_phase else upfirdn(taps, rows, 1, q)
    return ag.moveaxis(result[..., : ceil_div(rows.shape[-1], q)], -1, axis)


def resample(
    x: Any, num: int, t: Any = None, axis: int = 0, window: Any = None, domain: str = "time"
) -> Any:
    """A periodic signal at `num` points, by cutting or padding its spectrum."""
    one_of("resample", "domain", domain, ("time", "freq"))
    rows = ag.moveaxis(as_floats(x), axis, -1)
    length, shared = rows.shape[-1], min(num, rows.shape[-1])
    spectrum = ag.fft.fft(rows) if domain == "time" else rows
    if callable(window):
        window = window(np.fft.fftfreq(length))
    elif window is not None and not hasattr(window, "shape"):
        window = np.fft.fftshift(scipys("signal").get_window(window, length))
    if window is not None:
        spectrum = spectrum * ag.asarray(window, dtypes.real_of(rows.dtype), device=rows.device)
    kept = ag.zeros((*rows.shape[:-1], num), spectrum.dtype, device=rows.device)
    half, negative = shared // 2, (shared - 1) // 2
    kept[..., : half + 1] = spectrum[..., : half + 1]
    kept[..., num - negative :] = spectrum[..., length - negative :]
    if shared % 2 == 0 and num < length:  # two frequencies become one, or one two
        kept[..., half] += spectrum[..., -half]
    elif shared % 2 == 0 and num > length:
        kept[..., half] = kept[..., -half] = spectrum[..., half] / 2
    result = ag.fft.ifft(kept) * (num / length)
    is_real = domain == "time" and not dtypes.is_complex(rows.dtype)
    result = ag.moveaxis(result.real.copy() if is_real else result, -1, axis)
    if t is None:
        return result
    times = beside("resample", rows, t)
    return result, times[0] + (times[1] - times[0]) * (length / num) * ag.arange(
        num, device=rows.device
    )
