"""Eigenvalues and singular values of small matrices, by two-sided rotations in shared memory."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from anygpu._core.array import Array
from anygpu._core.dtypes import real_of
from anygpu._core.kernel import launch
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import (
    Const,
    barrier,
    helper,
    i32,
    local_id,
    select,
    sqrt,
    unroll,
    workgroup_max,
    workgroup_size,
)
from anygpu.linalg._numbers import Number, larger, precision_of, restoring, shrinking
from anygpu.linalg._stack import Stack, like, stack
from anygpu.linalg._teams import bucket, own, team_grid, team_index, team_memory, team_size

_MOST_SWEEPS = 30  # five to ten are usual

Square: TypeAlias = list[Number]  # two by two, row by row


def _shared_numbers(size: int, hermitian: bool) -> int:
    return (2 if hermitian else 3) * size * (size + 1) + 9 * (size // 2 + 1) + 3 * (size + 1)


def largest_side(x: Array, hermitian: bool) -> int:
    room = (x.device.target.shared_bytes - 3072) // x.dtype.itemsize
    return next(size for size in (64, 32, 16, 8) if _shared_numbers(size, hermitian) <= room)


def _product(a: Square, b: Square) -> Square:
    return [(a[i] * b[j]).plus(a[i + 1], b[j + 2]) for i in range(0, len(a), 2) for j in (0, 1)]


def _adjoint(a: Square) -> Square:
    return [a[i].conj() for i in (0, 2, 1, 3)]


def _rotation(hermitian: Square) -> Square:
    """The smaller rotation that makes it diagonal."""
    first, corner, _, second = hermitian
    gap = (second.real - first.real) * 0.5
    reach = abs(gap) + sqrt(gap * gap + corner.square())
    tangent = (corner / select(gap < 0, -reach, reach)).where(
        reach > precision_of(gap).epsilon ** 2
    )
    cosine = 1 / sqrt(1 + tangent.square())
    return [first.of(cosine), tangent * cosine, -tangent.conj() * cosine, first.of(cosine)]


def _polar_factor(square: Square) -> Square:
    """The matrix plus its cofactors, turned by the determinant's phase so that nothing cancels."""
    a, b, c, d = square
    phase = (a * d - b * c).phase()
    first, second = a.plus(phase, d.conj()), b.plus(-phase, c.conj())
    length = sqrt(first.square() + second.square())
    first, second = first / length, second / length
    return [first, second, -(phase * second.conj()), phase * first.conj()]


@helper
def _rotations(square: Square, hermitian: bool) -> tuple[Square, Square, Any]:
    """The left and right factors that make it diagonal, and whether it needs them."""
    first, above, below, second = [value.size() for value in square]
    corner, epsilon = larger(above, below), precision_of(first).epsilon
    needed = corner > epsilon * larger(sqrt(first * second) * 0.5, epsilon)
    scale = shrinking(larger(corner, larger(first, second)))
    scaled = [value * scale for value in square]
    if hermitian:
        left = right = _rotation(scaled)
    else:
        polar = _polar_factor(scaled)
        right = _rotation(_product(_adjoint(polar), scaled))
        left = _product(polar, right)
    same = [square[0].of(value) for value in (1, 0, 0, 1)]
    left, right = [[x[i].where(needed, same[i]) for i in unroll(4)] for x in (left, right)]
    return left, right, needed


def _pair(number: int, turn: int, last: int) -> tuple[int, int]:
    """A round-robin tournament, in which `last` stays put."""
    ahead, behind = turn + number, turn - number
    ahead = select(ahead >= last, ahead - last, ahead)
    return select(behind < 0, behind + last, behind), select(number == 0, last, ahead)


@helper
def _sweep(a: Stack, vectors: list[Stack], turns: Stack, even: int, hermitian: bool) -> Any:
    """Rotate every pair of rows and columns once. Returns whether any pair needed it."""
    pair, line, down, rotated = local_id(0), local_id(1), workgroup_size(1), False
    for turn in range(even - 1):
        columns, needed = _pair(pair, turn, even - 1), False
        if line == 0 and 2 * pair < even:
            left, right, needed = _rotations([a[i, j] for i in columns for j in columns], hermitian)
            for i, value in enumerate(left if hermitian else left + right):
                turns[i, pair] = value
            turns[8, pair] = a.zero().of(needed)
        rotated = rotated | needed
        barrier()
        if 2 * pair < even:
            sides = [
                [turns[first + i, pair] for i in unroll(4)] for first in (0, 4)[: 2 - hermitian]
            ]
            for other in range(line, even // 2, down):
                rows, left = _pair(other, turn, even - 1), [turns[i, other] for i in unroll(4)]
                square = _product([a[i, j] for i in rows for j in columns], sides[-1])
                square = _product(_adjoint(left), square)
                kept = (other != pair) | (turns[8, pair].real == 0)
                for i in unroll(4):
                    a[rows[i // 2], columns[i % 2]] = square[i].where(kept | (i in (0, 3)))
            for row in range(line, even, down):
                for side, x in enumerate(vectors):
                    turned = _product([x[row, j] for j in columns], sides[side])
                    x[row, columns[0]], x[row, columns[1]] = turned
        barrier()
    return rotated


@helper
def _load(work: Stack, vectors: list[Stack], a: Stack, size: int, hermitian: bool) -> Any:
    """Scale the matrix to about 1, and pad it with zeros. Returns its largest part."""
    n, member, peak = a.rows, local_id() % team_size(), a.zero().real
    for place in range(member, size * size, team_size()):
        row, column, value = place // size, place % size, a.zero()
        if row < n and column < n:
            value = a[max(row, column), min(row, column)] if hermitian else a[row, column]
        if hermitian:
            value = value.where(
                row > column, value.conj().where(row < column, value.of(value.real))
            )
        work[row, column], peak = value, larger(peak, value.size())
        for x in vectors:
            x[row, column] = value.of(row == column)
    peak = workgroup_max(peak, team_size())
    for place in range(member, size * size, team_size()):
        value = work[place // size, place % size]
        work[place // size, place % size] = (value * shrinking(peak)).where(peak < math.inf)
    barrier()
    return peak


@ProbedKernel
def _jacobi(values: Stack, outs: tuple[Stack, ...], a: Stack, hermitian: Const[bool]) -> None:
    size, n, member = 2 * workgroup_size(0), a.rows, local_id() % team_size()
    work, turns = team_memory(a, size, size), team_memory(a, 9, size // 2)
    vectors = [team_memory(a, size, size) for _ in unroll(2 - hermitian)]
    peak = _load(work, vectors, own(a), size, hermitian)
    for _ in range(_MOST_SWEEPS):
        if workgroup_max(i32(_sweep(work, vectors, turns, n + n % 2, hermitian))) == 0:
            break
    # Rounding stretches a vector and its value alike, so the vector's length corrects both.
    found = team_memory(values, 3, size)
    for j in range(member, n, team_size()):
        squares = [a.zero().real for _ in vectors]
        for row in range(n):
            squares = [
                total + x[row, j].square() for total, x in zip(squares, vectors, strict=True)
            ]
        lengths = [sqrt(total) for total in squares]
        value = work[j, j].real if hermitian else work[j, j].absolute()
        found[0, j], found[1, j], found[2, j] = (
            value / (lengths[0] * lengths[-1]),
            lengths[0],
            lengths[-1],
        )
    barrier()
    if team_index() < a.count:
        for j in range(local_id(0), n, workgroup_size(0)):
            value, rank = found[0, j].real, 0
            for i in range(n):
                other = found[0, i].real
                rank += i32(
                    (other < value if hermitian else other > value) | (other == value) & (i < j)
                )
            if local_id(1) == 0:
                own(values).store((rank, 0), value * restoring(peak))
            for side, out in enumerate(outs):
                phase = a.zero().of(1) if hermitian or side else work[j, j].phase()
                factor = phase * select(peak < math.inf, 1 / found[1 + side, j].real, math.nan)
                for row in range(local_id(1), n, workgroup_size(1)):
                    own(out).store((row, rank), vectors[side][row, j] * factor)


def diagonalise(a: Array, hermitian: bool, with_vectors: bool) -> tuple[Array, ...]:
    """Rising eigenvalues from the lower triangle, and V; or falling singular values, U and V."""
    count, n, _ = a.shape
    size = bucket(n)
    values = like(a, (count, n), real_of(a.dtype))
    vectors = [like(a) for _ in range((2 - hermitian) * with_vectors)]
    grid = team_grid(a, size // 2, max(1, size // 4), _shared_numbers(size, hermitian))
    outs = tuple(map(stack, vectors))
    launch(_jacobi(stack(values), outs, stack(a), hermitian, work=200 * a.size * n, **grid))
    return values, *vectors
