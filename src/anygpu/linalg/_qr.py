"""Householder QR: panels by a workgroup, blocks of reflectors by matmul, tall matrices in parts."""

from __future__ import annotations

from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.reduce import reduction
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import Const, barrier, helper, local_id, workgroup_size
from anygpu.linalg._numbers import Number, Reflector, restoring, shrinking
from anygpu.linalg._stack import (
    Stack,
    adjoint,
    conjugate,
    copied,
    fill,
    identity,
    like,
    peaks,
    stack,
    subtract_product,
    upper_triangle,
)
from anygpu.linalg._teams import (
    column_products,
    in_place_width,
    own,
    panel_of,
    set_column,
    staged,
    team_index,
    team_memory,
)
from anygpu.linalg._triangular import solve_lower, solve_upper

_APPLIED_TOGETHER = 128  # reflectors
_SUMMED_ROWS = 64
_SHORTEST_PART = 256  # rows


def _add_column(panel: Stack, first: int, column: int, j: int, factor: Number) -> None:
    set_column(panel, first, column, lambda i: panel[i, column].plus(panel[i, j], factor))


def _reflect_axis(panel: Stack, j: int, tau: Number) -> None:
    """Column `j` holds a reflector's vector, and gets that column of the reflector."""
    set_column(panel, j, j, lambda i: tau.of(i == j).plus(-tau, panel[i, j]))


@helper
def _expand(panel: Stack, taus: Stack, sums: Stack, column: int, in_place: bool) -> None:
    """Turn reflectors into the first columns of their product."""
    inside = local_id(0) < panel.columns
    for j in range(panel.columns - 1, -1, -1):
        column_products(panel, j, column, j + 1, sums)
        weight = -(taus[0, j] * sums[0, column])
        if inside and column > j:
            _add_column(panel, j, column, j, weight)
        barrier(in_place)
        if inside and column == j:
            _reflect_axis(panel, j, taus[0, j])
        barrier(in_place)


@ProbedKernel
def _qr_panel(r: Stack, a: Stack, taus: Stack | None, height: Const[int]) -> None:
    """`a` becomes the reflectors, or Q itself if there are no `taus`. It is no wider than tall."""
    panel, result, triangle = staged(a, height), own(a), own(r)
    column, inside = min(local_id(0), a.columns - 1), local_id(0) < a.columns
    stores = inside and team_index() < a.count
    sums = team_memory(a, workgroup_size(1), workgroup_size(0))
    own_tau, own_scale = a.zero(), a.zero()
    for j in range(a.columns):
        corner, head = panel[j, j], panel[j, column]
        column_products(panel, j, column, j + 1, sums)
        beta, tau, scale = Reflector.of(corner, sums[0, j].real)
        weight = tau.conj() * head.plus(scale.conj(), sums[0, column])
        if column == j:
            own_tau, own_scale = tau, scale
        if local_id(1) == 0 and stores:
            triangle[j, column] = beta.where(column == j, (head - weight).where(column > j))
        if inside and column > j:
            _add_column(panel, j + 1, column, j, -(scale * weight))
        barrier(not height)

    def reflector(row: int) -> Number:
        return (panel[row, column] * own_scale).where(row > column, own_tau.of(row == column))

    if taus is None:
        kept = team_memory(a, 1, workgroup_size(0))
        if inside:
            set_column(panel, 0, column, reflector)
            kept[0, column] = own_tau
        barrier(not height)
        _expand(panel, kept, sums, column, not height)
        if height and stores:
            set_column(result, 0, column, lambda i: panel[i, column])
    elif stores:
        set_column(result, 0, column, reflector)
        own(taus).store((column, 0), own_tau)


def _factor_panel(r: Array, a: Array, taus: Array | None) -> None:
    height, grid = panel_of(a)
    launch(_qr_panel(stack(r), stack(a), None if taus is None else stack(taus), height, **grid))


def _lower_triangle(row: int, column: int, out: Stack, x: Stack) -> Number:
    return x[row, column].where(row >= column)


def _gram(x: Array) -> Array:
    """`x* x` in short sums. In a long one of like terms, rounding errors all lean one way."""
    count, rows, columns = x.shape
    if rows <= _SUMMED_ROWS:
        return adjoint(x) @ x
    parts = ceil_div(rows, _SUMMED_ROWS)
    cut = fill(like(x, (count, parts * _SUMMED_ROWS, columns)), padded, x)
    cut = cut.reshape(count * parts, _SUMMED_ROWS, columns)
    return reduction.sum((adjoint(cut) @ cut).reshape(count, parts, columns, columns), axis=1)


def reflect(c: Array, vectors: Array, taus: Array, triangular: bool = False) -> None:
    """Multiply `c`, which may be upper `triangular`, by the reflectors in a lower triangle.

    A block of them is 1 - V T V*. The inverse of T is the upper triangle of V* V, with one over
    the taus on its diagonal.
    """
    vectors = fill(like(vectors), _lower_triangle, vectors)
    for start in reversed(range(0, taus.shape[1], _APPLIED_TOGETHER)):
        block = slice(start, start + _APPLIED_TOGETHER)
        columns, changed = vectors[:, start:, block], c[:, start:, start * triangular :]
        weights = adjoint(columns) @ changed
        solve_upper(_gram(columns), weights, inverses=taus[:, block])
        subtract_product(changed, columns, weights)


def _eliminate(r: Array, a: Array, taus: Array) -> None:
    """`a` begins with reflectors. Apply their adjoint to the rest, whose first rows go to `r`."""
    width = taus.shape[1]
    if r.size:
        vectors, rest = a[..., :width], a[..., width:]
        products = adjoint(vectors) @ a
        solve_lower(products[..., :width], products[..., width:], inverses=conjugate(taus))
        subtract_product(rest, vectors, products[..., width:])
        fill(r, copied, rest[:, :width])


def _blocked(a: Array, columns: int) -> tuple[Array, Array]:
    """`a` is overwritten."""
    count, m, n = a.shape
    steps = min(m, n)
    r, taus = like(a, (count, steps, n)), like(a, (count, steps))
    if n <= min(m, in_place_width(a)) and columns == n:
        _factor_panel(r, a, None)
        return a, r
    for left in range(0, steps, _APPLIED_TOGETHER):
        right, width = min(left + _APPLIED_TOGETHER, steps), in_place_width(a[:, left:])
        for start in range(left, right, width):
            end = min(start + width, right)
            _factor_panel(r[:, start:end, start:end], a[:, start:, start:end], taus[:, start:end])
            _eliminate(r[:, start:end, end:right], a[:, start:, start:right], taus[:, start:end])
        if right < n:
            corner = a[:, left:right, left:right]
            fill(corner, _lower_triangle, corner)
            _eliminate(r[:, left:right, right:], a[:, left:, left:], taus[:, left:right])
    fill(r, upper_triangle, r)
    q = fill(like(a, (count, m, columns)), identity)
    if columns:
        reflect(q, a[..., :steps], taus, triangular=True)
    return q, r


@helper
def padded(row: int, column: int, out: Stack, x: Stack) -> Number:
    return x[min(row, x.rows - 1), column].where(row < x.rows)


def _scaled_qr(a: Array, columns: int) -> tuple[Array, Array]:
    """A tall matrix is cut into parts, whose stacked triangles are then factored."""
    count, m, n = a.shape
    height = max(_SHORTEST_PART, 4 * n)
    if m <= 2 * height or columns > n:
        return _blocked(a, columns)
    parts = ceil_div(m, height)
    # Rows of padding stay zero in Q, as they lie below the first n rows of the stacked triangles.
    if m % height:
        a = fill(like(a, (count, parts * height, n)), padded, a)
    q, triangles = _blocked(a.reshape(count * parts, height, n), columns)
    joining, r = _scaled_qr(triangles.reshape(count, parts * n, n), columns)
    if not columns:
        return like(a, (count, m, 0)), r
    q = q @ joining.reshape(count * parts, n, n)
    return q.reshape(count, parts * height, n)[:, :m], r


def _shrunk_columns(row: int, column: int, out: Stack, a: Stack, peak: Stack) -> Number:
    return a[row, column] * shrinking(peak[0, column].real)


def _restored_triangle(row: int, column: int, out: Stack, r: Stack, peak: Stack) -> Number:
    return (r[row, column] * restoring(peak[0, column].real)).where(row <= column)


def factor(a: Array, columns: int) -> tuple[Array, Array]:
    """The first `columns` of Q, which are none, min(m, n) or m; and min(m, n) rows of R."""
    count, m, n = a.shape
    if not a.size:
        return fill(like(a, (count, m, columns)), identity), like(a, (count, min(m, n), n))
    peak = peaks(a, 1)
    q, r = _scaled_qr(fill(like(a), _shrunk_columns, a, peak), columns)
    return q, fill(r, _restored_triangle, r, peak)
