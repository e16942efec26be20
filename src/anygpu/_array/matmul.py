"""The dense matrix product."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from anygpu._array import dtypes, hooks, terms
from anygpu._array.arithmetic import operands_of
from anygpu._array.array import Array, allocate
from anygpu._array.complexes import Complex
from anygpu._array.creation import assign
from anygpu._array.dtypes import DType
from anygpu._array.elementwise import Fusable, halves, inline_operand, widest_axis, write
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.layout import Shape, broadcast_shapes
from anygpu._array.matmul_kernels import (
    ACROSS,
    PADDING,
    RUN,
    Factor,
    Product,
    Tile,
    multiply_on_matrix_units,
    multiply_panels,
    multiply_tiles,
)
from anygpu._array.reducing import Reduction, fold_of
from anygpu._array.reduction import reduce_into
from anygpu._array.terms import Call, Input, Output, Term
from anygpu._array.views import as_pairs, broadcast_to
from anygpu._graph.operator import apply
from anygpu._graph.rewrite import Graph, Stage, rule
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import MAX_ELEMENTS, Command, binding_limit, device_of
from anygpu._runtime.storage import Storage

_DEEPEST_PART = 16384  # keeps an invocation's loops within every driver's limit
_SHALLOWEST_PART = 256
_FEWEST_TILED = 64  # results in one matrix; fewer are plain sums of products
_PANEL_BYTES = 512 << 10  # stays in a core's second-level cache
_PANEL_TILES = 64  # of rows that pass each panel, to repay copying it
_CHEAP_TERM = 4  # nodes; a factor is loaded again for each tile


def _panel(device: Device, dtype: DType, columns: int) -> Tile:
    """As many sums as fit in the vector registers, beside one row of the panel."""
    lanes = device.target.subgroup_size
    registers = device.capabilities.simd_registers * 4 // dtype.itemsize
    vectors = 4 if registers >= 32 and columns > 2 * lanes else 2 if registers >= 16 else 1
    rows = max(1, min(6, (registers - 1) // vectors - 1))
    return Tile(rows, vectors * lanes, _PANEL_BYTES // (vectors * lanes * dtype.itemsize))


def _most_parts(device: Device, dtype: DType, depth: int, columns: int) -> int:
    on_simd = device.capabilities.simd_registers
    return -(-depth // (_panel(device, dtype, columns).depth if on_simd else _DEEPEST_PART))


@dataclass(eq=False)
class Matmul(Fusable):
    """`left` has the shape (*batch, m, k) and `right` (*batch, k, n); both are of one dtype."""

    left: Term
    right: Term
    batch: Shape
    m: int
    n: int
    k: int

    @property
    def rows(self) -> int:
        return math.prod(self.batch) * self.m

    def operands(self) -> list[Storage]:
        return terms.storages(self.left) + terms.storages(self.right)

    def commands(self) -> Iterable[Command]:
        device = self.output.array.device
        if terms.dtype_of(self.left) != dtypes.float16:
            return self._commands(device, None)
        with _probe.verified(device):
            return self._commands(device, self._matrix_tiling(device))

    def _groups(self, tile: Tile) -> int:
        return math.prod(self.batch) * -(-self.m // tile.rows) * -(-self.n // tile.columns)

    def _fills(self, tile: Tile, device: Device) -> bool:
        whole = self.m >= tile.rows and self.n >= tile.columns
        return whole and self._groups(tile) >= device.capabilities.compute_units

    def _matrix_tiling(self, device: Device) -> tuple[Tile, int] | None:
        target = device.target
        if target.matrix is None:
            return None
        m, n, k = target.matrix
        subgroups = min(8, min(256, target.max_workgroup) // target.subgroup_size)
        for down, across in ((4, 2), (2, 1)):
            tile = Tile(2 * down * m, subgroups // 2 * across * n, 2 * k)
            words = (tile.rows + tile.columns + 2 * tile.depth) * (tile.depth // 2 + PADDING)
            fits = subgroups > 1 and 4 * (words + subgroups * m * n) <= target.shared_bytes
            if fits and (across == 1 or self._fills(tile, device)):
                return tile, subgroups * target.subgroup_size
        return None

    def _register_tiling(self, device: Device, dtype: DType) -> tuple[Tile, int]:
        workgroup = min(256, device.target.max_workgroup)
        down = workgroup // ACROSS
        tile = Tile(8 * down, 8 * ACROSS, 16)
        if dtype.itemsize > 4 or not self._fills(tile, device):
            tile = Tile(down if self.m <= down else 4 * down, 4 * ACROSS, 16)
        size = (tile.rows + tile.columns + 2 * PADDING) * tile.depth * dtype.itemsize
        return tile._replace(depth=8) if size > device.target.shared_bytes else tile, workgroup

    def _factor(self, term: Term, extent: int, is_left: bool, device: Device) -> Factor:
        """Read along whichever axis is closer together in memory."""
        shape = (*self.batch, extent, self.k) if is_left else (*self.batch, self.k, extent)
        layouts = [leaf.array._layout for leaf in terms.inputs(term)]
        flipped = not device.capabilities.simd_registers and any(
            0 < abs(layout.strides[-2]) < abs(layout.strides[-1]) for layout in layouts[:1]
        )
        if flipped:
            order = [*range(len(self.batch)), -1, -2]
            term = terms.viewed(term, lambda layout: layout.permuted(order))
            shape = (*self.batch, shape[-1], shape[-2])
        values = hooks.reader(term, shape, len(shape) - 1)
        return Factor(values, extent, is_left != flipped, shape[-1] % RUN == 0)

    def _parts(self, device: Device, dtype: DType, tile: Tile) -> int:
        """The depth is cut where it is too long for one invocation, or the tiles are too few."""
        filling = 2 * device.capabilities.compute_units // self._groups(tile)
        room = binding_limit(device) // (self.rows * self.n * dtype.itemsize)
        wanted = min(filling, self.k // _SHALLOWEST_PART, room)
        return max(wanted, _most_parts(device, dtype, self.k, self.n))

    def _commands(self, device: Device, on_matrix: tuple[Tile, int] | None) -> list[Command]:
        dtype, on_simd = (
            dtypes.widened(terms.dtype_of(self.left)),
            device.capabilities.simd_registers,
        )
        if on_simd:
            tile, workgroup = _panel(device, dtype, self.n), device.target.subgroup_size
            covered = tile._replace(rows=tile.rows * _PANEL_TILES)
        else:
            tile, workgroup = on_matrix or self._register_tiling(device, dtype)
            covered = tile
        span = -(-self.k // self._parts(device, dtype, covered))
        span += -span % (RUN if on_simd else tile.depth)
        parts, batches = -(-self.k // span), math.prod(self.batch)
        partial = allocate((parts, self.rows, self.n), dtype, device) if parts > 1 else None
        job = Product(
            self._destination(partial),
            *self._factors(device, dtype),
            batches,
            self.k,
            span,
            dtypes.ELEMENT[dtype],
            self.n % RUN == 0 or bool(on_simd),
        )
        grid: dict[str, Any] = {
            "groups": (-(-self.n // covered.columns), -(-self.m // covered.rows), parts * batches),
            "workgroup": workgroup,
            "work": 2.0 * self.rows * self.n * self.k,
        }
        if on_simd:
            command = multiply_panels(job, tile, covered.rows, **grid)
        else:
            command = (multiply_on_matrix_units if on_matrix else multiply_tiles)(job, tile, **grid)
        return [command] if partial is None else [command, *self._total(partial).commands()]

    # A convolution replaces these three, and shares the rest.
    def _factors(self, device: Device, dtype: DType) -> tuple[Factor, Factor]:
        return (
            self._factor(terms.converted(self.left, dtype), self.m, True, device),
            self._factor(terms.converted(self.right, dtype), self.n, False, device),
        )

    def _destination(self, partial: Array | None) -> hooks.Writer:
        return self.writer() if partial is None else hooks.writer(Output.plain(partial), 2)

    def _total(self, partial: Array) -> Reduction:
        fold = fold_of("sum", partial.dtype)
        return Reduction(self.output, fold, Input(partial), partial.shape, (0,), columns=self.n)


@fast_path("float16 matmul")
def _probe(device: Device) -> Array:
    left, right = (drawn(device, *shape, dtype=dtypes.float16) for shape in ((40, 72), (72, 36)))
    return matmul(left, right)


@rule(Matmul, Stage.LOAD)
def _compute_while_loading(graph: Graph, product: Matmul) -> bool:
    # A CPU reads the left factor one value at a time, in its innermost loop.
    on_simd = product.output.array.device.capabilities.simd_registers
    for side in ("right",) if on_simd else ("left", "right"):
        term = inline_operand(graph, product, getattr(product, side))
        if term is not None and len(terms.nodes(term)) <= _CHEAP_TERM:
            changed = (
                replace(product, left=term) if side == "left" else replace(product, right=term)
            )
            graph.replace(product, changed)
            return True
    return False


def _spread(out: Array, left: Array, right: Array) -> tuple[Shape, Array, Array]:
    """The shape (*batch, m, n, k), and both factors in it."""
    shape = (*out.shape, left.shape[-1])
    return (
        shape,
        broadcast_to(left[..., None, :], shape),
        broadcast_to(right.mT[..., None, :, :], shape),
    )


def _multiply(out: Array, left: Array, right: Array, dtype: DType) -> None:
    """All three have one batch shape. The factors are converted to `dtype` first."""
    *batch, m, n = out.shape
    k, device, wide = left.shape[-1], out.device, dtypes.widened(dtype)
    shape, *spread = _spread(out, left, right)
    if min(m, n) == 1 or m * n < _FEWEST_TILED:
        factors = tuple(terms.converted(terms.converted(Input(x), dtype), wide) for x in spread)
        products = Call(operator.mul, factors, wide)
        reduce_into(out[..., None], fold_of("sum", wide), products, shape, (out.ndim,))
        return
    axis = widest_axis([out[..., None], *spread])
    parts = _most_parts(device, wide, k, n)
    scratch = parts * out.size * wide.itemsize if parts > 1 else 0
    too_many = math.prod(batch) * max(k, m, n) > MAX_ELEMENTS
    if axis is None and (too_many or scratch > min(binding_limit(device), MAX_ELEMENTS)):
        axis = out.shape.index(max(out.shape))
    if axis is None:
        a, b = (terms.converted(Input(x), dtype) for x in (left, right))
        apply(Matmul(Output.plain(out), a, b, tuple(batch), m, n, k))
    elif axis < out.ndim:
        for key in halves(shape, axis):
            rows, columns = key[: out.ndim - 1], (*key[: len(batch)], ..., *key[out.ndim - 1 :])
            _multiply(out[key], left[rows], right[columns], dtype)
    else:
        both = allocate((2, *out.shape), wide, device)
        for half, (*_, depths) in enumerate(halves(shape, axis)):
            _multiply(both[half], left[..., depths], right[..., depths, :], dtype)
        reduce_into(out[None], fold_of("sum", wide), Input(both), both.shape, (0,))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _multiply_complex(out: Array, left: Array, right: Array) -> None:
    """As one real product, which doubles either the result or the right factor: the smaller."""

    def rotated(z: Array) -> Term:
        return Call(_times_i, (Input(z),), z.dtype)

    def reals(z: Array) -> Array:
        return as_pairs(z).reshape(*z.shape[:-1], -1)

    part = dtypes.real_of(out.dtype)
    if out.size < right.size:
        both = allocate((*out.shape[:-1], 2, out.shape[-1]), out.dtype, out.device)
        rows = as_pairs(left).mT.reshape(*left.shape[:-2], -1, left.shape[-1])
        _multiply(
            *_batched(reals(both.reshape(*out.shape[:-2], -1, out.shape[-1])), rows, reals(right)),
            part,
        )
        whole = Call(operator.add, (Input(both[..., 0, :]), rotated(both[..., 1, :])), out.dtype)
        write("matmul", Output(out, whole))
    else:
        both = allocate((*right.shape[:-1], 2, right.shape[-1]), out.dtype, out.device)
        write("matmul", Output(both[..., 0, :], Input(right)))
        write("matmul", Output(both[..., 1, :], rotated(right)))
        rows = reals(both.reshape(*right.shape[:-2], -1, right.shape[-1]))
        _multiply(*_batched(reals(out), reals(left), rows), part)


def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product, as in NumPy. Narrow floats are summed in float32."""
    operands, device = operands_of("matmul", [x1, x2])
    if not all(isinstance(x, Array) and x.ndim for x in operands):
        raise ValueError("matmul takes arrays of one dimension or more; scale with `*`")
    x1, x2 = operands
    device_of("matmul", [x1._storage, x2._storage])
    left, right = x1[None] if x1.ndim == 1 else x1, x2[:, None] if x2.ndim == 1 else x2
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        raise ValueError(f"matmul: shapes {x1.shape} and {x2.shape} differ in depth: {k}, {depth}")
    batch = broadcast_shapes("matmul", [left.shape[:-2], right.shape[:-2]])
    dtype = dtypes.check(dtypes.promote(x1.dtype, x2.dtype), device)
    out = allocate((*batch, m, n), dtype, device)
    if out.size and k and dtypes.is_complex(dtype):
        _multiply_complex(out, *(x.astype(dtype, copy=False) for x in (left, right)))
    elif out.size and k:
        _multiply(*_batched(out, left, right), dtype)
    elif out.size:
        assign(out, 0)
    return out.reshape((*batch, *[m] * (x1.ndim > 1), *[n] * (x2.ndim > 1)))


def _batched(out: Array, left: Array, right: Array) -> tuple[Array, Array, Array]:
    """One batch shape for all. Batch axes that share the right factor become rows, if they can."""
    batch = out.shape[:-2]
    a = left._layout.broadcast((*batch, *left.shape[-2:]))
    b = right._layout.broadcast((*batch, *right.shape[-2:]))
    while len(a.shape) > 2 and (not b.strides[-3] or a.shape[-3] == 1):
        *outer, count, m, k = a.shape
        merged = a.reshaped((*outer, count * m, k))
        if merged is None:
            break
        a, b = merged, b.indexed((..., 0, slice(None), slice(None)))
    return out.reshape(*a.shape[:-1], -1), left._view(a), right._view(b)
