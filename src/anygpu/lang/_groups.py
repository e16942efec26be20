"""An invocation's place in the grid, and work shared within subgroups and workgroups."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

from anygpu._errors import KernelError
from anygpu.lang import _ir as ir
from anygpu.lang._builder import builder
from anygpu.lang._floats import format_of, greater, isnan, lesser, select
from anygpu.lang._interpreter import helper
from anygpu.lang._ir import Op, Type
from anygpu.lang._memory import shared
from anygpu.lang._target import Target
from anygpu.lang._types import ELEMENTS, Element, bitcast
from anygpu.lang._values import Scalar, Vector, as_scalar, coerce, compute, each

T = TypeVar("T")

_BY_TYPE: dict[Type, Element] = {e.stored: e for e in ELEMENTS.values() if e.stored is e.loaded}


def target() -> Target:
    """What the device offers, such as `subgroup_size` and `shared_bytes`, at compile time."""
    return builder().target


def unroll(*bounds: int) -> range:
    """Like `range`, but the loop is expanded and its variable is a compile-time integer."""
    return range(*bounds)


def _axis(axis: int) -> int:
    if type(axis) is not int or not 0 <= axis < 3:
        raise KernelError(f"an axis is 0, 1 or 2, not {axis!r}")
    return axis


def workgroup_size(axis: int | None = None) -> int:
    """Invocations in a workgroup, in all or along one axis, at compile time."""
    return builder().kernel.workgroup if axis is None else builder().shape[_axis(axis)]


def local_id(axis: int | None = None) -> int:
    """This invocation's index in its workgroup, flat or along one axis. Axis 0 varies fastest."""
    flat: Any = compute(Op.LOCAL_INDEX, Type.I32, bound=workgroup_size() - 1)
    if axis is not None:
        flat = flat // math.prod(builder().shape[: _axis(axis)]) % builder().shape[axis]
    return flat  # type: ignore[no-any-return]


def group_id(axis: int = 0) -> int:
    """This workgroup's index along an axis."""
    # The launcher cuts a grid that is too large for the device into slices.
    base: Any = Scalar(builder().scalar(("base", _axis(axis)), Type.I32))
    index: Any = base + compute((Op.GROUP_X, Op.GROUP_Y, Op.GROUP_Z)[axis], Type.I32)
    return Scalar(index.operand, 2**31 - 1)  # type: ignore[return-value]


def group_count(axis: int = 0) -> int:
    """How many workgroups the launch has along an axis."""
    count = builder().scalar(("count", _axis(axis)), Type.I32)
    return Scalar(count, 2**31 - 1)  # type: ignore[return-value]


def global_id(axis: int = 0) -> int:
    """This invocation's index in the whole grid along an axis."""
    index: Any = group_id(axis) * workgroup_size(axis) + local_id(axis)
    return Scalar(index.operand, 2**31 - 1)  # type: ignore[return-value]


def barrier(buffers: bool = False) -> None:
    """Wait for the whole workgroup, and see its writes to shared memory (and to `buffers`)."""
    builder().emit(ir.Barrier(buffers))


def _across_subgroup(op: Op, value: Any, *lane: Scalar) -> Any:
    builder().use_subgroups()

    def one(item: Any) -> Scalar:
        scalar = as_scalar(item)
        if scalar.type.size != 4:
            raise KernelError(f"subgroup operations take 32-bit numbers, not {scalar.type}")
        result = builder().value(scalar.type)
        builder().emit(ir.Compute(result, op, (scalar.operand, *(v.operand for v in lane))))
        return Scalar(result)

    return each(one, value)


def _extreme(op: Op, value: Any, of_all: Callable[[Any], Any]) -> Any:
    """Beside NaN, a device's own gives either operand. So users' floats go as ordered integers."""
    first = as_scalar(value[0] if isinstance(value, Vector) else value)
    if not (first.type.is_float and builder().in_user_code):
        return of_all(value)
    form = format_of(first)
    most = form.sign_bit - 1

    def ordered(bits: Any) -> Any:
        """It is its own inverse."""
        return bits ^ (bits >> form.width - 1 & most)

    def rank(x: Any) -> Any:
        return select(isnan(x), most if op is Op.MAX else ~most, ordered(bitcast(x, form.signed)))

    return bitcast(each(ordered, of_all(each(rank, form.element(value)))), form.element)


def subgroup_sum(value: T) -> T:
    """The sum over the subgroup. As in every subgroup operation, all its lanes take part."""
    return _across_subgroup(Op.SUBGROUP_SUM, value)  # type: ignore[no-any-return]


def subgroup_min(value: T) -> T:
    """The least value in the subgroup. NaN wins."""
    result: T = _extreme(Op.MIN, value, partial(_across_subgroup, Op.SUBGROUP_MIN))
    return result


def subgroup_max(value: T) -> T:
    """The greatest value in the subgroup. NaN wins."""
    result: T = _extreme(Op.MAX, value, partial(_across_subgroup, Op.SUBGROUP_MAX))
    return result


def subgroup_prefix_sum(value: T) -> T:
    """The sum over this lane and those before it."""
    return _across_subgroup(Op.SUBGROUP_PREFIX_SUM, value)  # type: ignore[no-any-return]


def subgroup_shuffle(value: T, lane: int) -> T:
    """The value that another lane holds."""
    source: Any = coerce(lane, Type.I32)
    source &= builder().use_subgroups() - 1
    return _across_subgroup(Op.SUBGROUP_SHUFFLE, value, source)  # type: ignore[no-any-return]


def subgroup_shuffle_xor(value: T, mask: int) -> T:
    """The value of the lane whose index is this one's XOR a compile-time `mask`."""
    if not 0 <= operator.index(mask) < builder().use_subgroups():
        raise KernelError(f"mask {mask} reaches outside a subgroup of {target().subgroup_size}")
    result: T = _across_subgroup(Op.SUBGROUP_SHUFFLE_XOR, value, as_scalar(mask))
    return result


@helper
def _through_shared(
    values: Vector[Any], combine: Callable[[Any, Any], Any], stride: int, width: int
) -> Vector[Any]:
    """Combine what every `stride`-th invocation holds, within each run of `width`."""
    slots, count = workgroup_size() // stride, width // stride
    slot = local_id() // stride
    scratch = shared(_BY_TYPE[values[0].type], slots * len(values))  # type: ignore[arg-type,var-annotated]
    if local_id() % stride == 0:
        for i, value in enumerate(values):
            scratch[i * slots + slot] = value
    barrier()
    first = slot // count * count
    left = count
    for _ in unroll(count.bit_length()):
        if left <= 16:
            break
        half = (left + 1) // 2
        if local_id() % stride == 0 and slot - first < left - half:
            for i in unroll(len(values)):
                at = i * slots + slot
                scratch[at] = combine(scratch[at], scratch[at + half])
        barrier()
        left = half
    totals = Vector(
        reduce(combine, [scratch[i * slots + first + j] for j in range(left)])
        for i in range(len(values))
    )
    barrier()  # a loop may come back and overwrite the scratch
    return totals


def _reduce(
    value: Any, width: int | None, op: Op | None, combine: Callable[[Any, Any], Any]
) -> Any:
    workgroup, lanes = workgroup_size(), target().subgroup_size
    width = workgroup if width is None else width
    if width < 1 or workgroup % width:
        raise KernelError(f"a workgroup of {workgroup} is not whole runs of {width}")
    values = Vector(map(as_scalar, value if isinstance(value, Vector) else [value]))
    stride = 1
    if width > 1 and lanes and workgroup % lanes == 0 and values[0].type.size == 4:
        if op is not None and width % lanes == 0:
            values, stride = _across_subgroup(op, values), lanes
        elif width % lanes == 0 or lanes % width == 0:
            while stride < min(width, lanes):
                values = each(combine, values, subgroup_shuffle_xor(values, stride))
                stride *= 2
    if stride < width:
        values = _through_shared(values, combine, stride, width)
    elif width > 1 and builder().checked and builder().in_user_code:
        barrier()  # so that it is reported if only some come here, whatever the subgroup's size
    return values if isinstance(value, Vector) else values[0]


def workgroup_fold(value: T, combine: Callable[[Any, Any], Any], width: int | None = None) -> T:
    """As `workgroup_sum`, with any function that is associative and commutative."""
    result: T = _reduce(value, width, None, combine)
    return result


def workgroup_sum(value: T, width: int | None = None) -> T:
    """The sum over the workgroup, or over each run of `width` invocations. All take part."""
    return _reduce(value, width, Op.SUBGROUP_SUM, operator.add)  # type: ignore[no-any-return]


def workgroup_min(value: T, width: int | None = None) -> T:
    """The least value, over the same invocations as `workgroup_sum`. NaN wins."""
    result: T = _extreme(Op.MIN, value, lambda x: _reduce(x, width, Op.SUBGROUP_MIN, lesser))
    return result


def workgroup_max(value: T, width: int | None = None) -> T:
    """The greatest value, over the same invocations as `workgroup_sum`. NaN wins."""
    result: T = _extreme(Op.MAX, value, lambda x: _reduce(x, width, Op.SUBGROUP_MAX, greater))
    return result
