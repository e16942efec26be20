"""Loops whose body `jit` traces and compiles once, however often it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from anygpu._compiler.control import Loop
from anygpu._core import dtypes, pytree
from anygpu._core.array import Array, scalar_if_lone
from anygpu._core.operator import Trace, apply, current_tapes, current_trace, recording, tracing
from anygpu._ops.map.creation import array, asarray, empty, empty_like, full, full_like
from anygpu._runtime.devices import Device
from anygpu._runtime.storage import Storage

__all__ = ["scan", "while_loop"]

T = TypeVar("T")

_NUMBERS = (int, float, complex, np.number, np.bool_)


def _device_of(leaves: Sequence[Any]) -> Device | None:
    return next((leaf.device for leaf in leaves if isinstance(leaf, Array)), None)


def _as_array(name: str, leaf: Any, device: Device | None) -> Array:
    if isinstance(leaf, _NUMBERS):
        return full((), leaf, device=device)
    if not isinstance(leaf, Array | np.ndarray):
        raise TypeError(f"{name} carries arrays and numbers, not {type(leaf).__name__}")
    return leaf if isinstance(leaf, Array) else asarray(leaf, device=device)


def _tree(structure: pytree.Structure, leaves: Sequence[Array]) -> Any:
    """Leaves of no dimensions are scalars in every iteration, so `+=` always rebinds them."""
    return pytree.unflatten(structure, [x if x.ndim else scalar_if_lone(x[...]) for x in leaves])


class _Carry:
    """The state of a loop, which keeps its structure, shapes and dtypes. It starts as a copy."""

    def __init__(self, name: str, tree: Any, others: Sequence[Any] = ()) -> None:
        leaves, self._structure = pytree.flatten(tree)
        self._name, self.device = name, _device_of([*leaves, *others])
        self.leaves = [array(_as_array(name, leaf, self.device)) for leaf in leaves]

    def tree(self) -> Any:
        return _tree(self._structure, self.leaves)

    def checked(self, tree: Any) -> list[Array]:
        try:
            leaves = pytree.flatten_like(self._structure, tree)
        except ValueError as error:
            raise TypeError(f"{self._name}: the body must return its state, but {error}") from None
        found = []
        for old, leaf in zip(self.leaves, leaves, strict=True):
            is_weak = isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)
            if is_weak and dtypes.promote_with_number(old.dtype, leaf) == old.dtype:
                leaf = full_like(old, leaf)
            new = _as_array(self._name, leaf, old.device)
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                was, became = (f"{x.dtype} of shape {x.shape} on {x.device}" for x in (old, new))
                raise TypeError(f"{self._name}: the body turns a state of {was} into {became}")
            found.append(new)
        return found

    def advance(self, tree: Any, others: Sequence[Array] = ()) -> None:
        """Eagerly. No two leaves share memory, since the body may update them in place."""
        taken = {x._storage for x in others}
        self.leaves = self.checked(tree)
        for number, leaf in enumerate(self.leaves):
            if leaf._storage in taken or leaf._layout.repeats:
                self.leaves[number] = leaf.copy()
            taken.add(leaf._storage)


class _Body:
    """The trace of one iteration. It reads the state from one buffer and writes it to another."""

    def __init__(self, outer: Trace, carry: _Carry) -> None:
        self._outer, self._carry = outer, carry
        self.trace = Trace(outer.placeholders)
        self._pairs: list[tuple[Array, Array]] = []

    def shared(self, make: Callable[[], Array]) -> Array:
        """An empty array that outlives the iteration."""
        with tracing(self._outer):
            result = make()
        self.trace.placeholders.add(result._storage)
        return result

    def store(self, tree: Any) -> None:
        carry = self._carry
        for number, (old, new) in enumerate(zip(carry.leaves, carry.checked(tree), strict=True)):
            if new._identity() != old._identity():
                carry.leaves[number] = second = self.shared(lambda: empty_like(old))  # noqa: B023
                second[...] = new
                self._pairs.append((old, second))

    def finish(self, count: int = 0, condition: Array | None = None) -> None:
        operators, is_local = self.trace.operators, self._is_local
        pairs = [(first._storage, second._storage) for first, second in self._pairs]
        written = [s for each in operators for s in each.writes() if not is_local(s)]
        written = list(dict.fromkeys(written + [storage for pair in pairs for storage in pair]))
        read = [s for each in operators for s in each.reads() if not is_local(s)]
        flag = None if condition is None else condition._storage
        # What it writes also counts as read, as the loop may leave any of it as it was.
        apply(Loop(operators, list(dict.fromkeys(read + written)), written, pairs, count, flag))
        if count % 2 == 0:
            firsts = {id(second): first for first, second in self._pairs}
            self._carry.leaves = [firsts.get(id(leaf), leaf) for leaf in self._carry.leaves]

    def _is_local(self, storage: Storage) -> bool:
        return storage.placeholder and storage not in self._outer.placeholders


def _truth(value: Any) -> Any:
    shape = value.shape if isinstance(value, Array) else np.shape(value)
    if shape or not isinstance(value, (Array, *_NUMBERS)):
        found = f"shape {shape}" if shape else type(value).__name__
        raise TypeError(f"while_loop: the condition must give one truth value, not {found}")
    return value


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`while condition(state): state = body(state)`, on a copy of `state`; gives the last state.

    The state is a pytree of arrays and numbers, whose shapes and dtypes must not change.
    """
    carry, outer = _Carry("while_loop", state), current_trace()
    if outer is not None and current_tapes():
        raise RuntimeError(
            "under `jit`, gradients cannot pass through `while_loop`, whose number of iterations "
            "is not known; use `scan`, or take the gradient outside `jit`"
        )
    if outer is None:
        while _truth(condition(carry.tree())):
            carry.advance(body(carry.tree()))
    else:
        first = _truth(condition(carry.tree()))
        flag = empty((), dtypes.bool_, device=_device_of([first]) or carry.device)
        flag[...] = first
        iteration = _Body(outer, carry)
        with tracing(iteration.trace):
            iteration.store(body(carry.tree()))
            flag[...] = _truth(condition(carry.tree()))
        iteration.finish(condition=flag)
    result: T = carry.tree()
    return result


def _length(inputs: Sequence[Array], length: int | None) -> int:
    if any(not x.ndim for x in inputs):
        raise ValueError("scan: each of xs needs an axis to scan along")
    lengths = {len(x) for x in inputs} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise ValueError(f"scan takes xs of one length, or a length; it got {sorted(lengths)}")
    return lengths.pop()


class _Scan:
    def __init__(self, step: Callable[..., Any], carry: Any, xs: Any, length: int | None) -> None:
        leaves, self._structure = pytree.flatten(xs)
        self._step, self.carry = step, _Carry("scan", carry, leaves)
        self._inputs = [_as_array("scan", leaf, self.carry.device) for leaf in leaves]
        self.count = _length(self._inputs, length)

    def _call(self, rows: list[Array]) -> tuple[Any, Any]:
        result = self._step(self.carry.tree(), _tree(self._structure, rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the step must return a pair, the carry and an output or None")
        return result[0], pytree.tree_map(
            lambda y: _as_array("scan", y, self.carry.device), result[1]
        )

    def _stacked_like(self, y: Array) -> Array:
        return empty((self.count, *y.shape), y.dtype, device=y.device)

    def unrolled(self, reverse: bool) -> Any:
        outputs: Any = None
        for done, index in enumerate(range(self.count)[:: -1 if reverse else 1]):
            state, ys = self._call([x[index, ...].copy() for x in self._inputs])
            outputs = outputs if done else pytree.tree_map(self._stacked_like, ys)
            stacks, structure = pytree.flatten(outputs)
            for stack, y in zip(stacks, pytree.flatten_like(structure, ys), strict=True):
                if (y.shape, y.dtype) != (stack.shape[1:], stack.dtype):
                    raise TypeError("scan: the step's outputs must keep their shapes and dtypes")
                stack[index, ...] = y
            self.carry.advance(state)
        return outputs

    def empty(self) -> Any:
        """With no step to take, the shapes of the outputs come from a trace that never runs."""
        outer = current_trace()
        with tracing(Trace(() if outer is None else outer.placeholders)), recording(()):
            state, ys = self._call(
                [empty(x.shape[1:], x.dtype, device=x.device) for x in self._inputs]
            )
            self.carry.checked(state)
        return pytree.tree_map(self._stacked_like, ys)

    def traced(self, outer: Trace, reverse: bool) -> Any:
        first, stride = (self.count - 1, -1) if reverse else (0, 1)
        index = full((1,), first, dtypes.int32, device=self.carry.device)
        iteration = _Body(outer, self.carry)

        def stored(y: Array) -> Array:
            stack = iteration.shared(lambda: self._stacked_like(y))
            stack[index.to_device(y.device)] = y[None]
            return stack

        with tracing(iteration.trace):
            state, ys = self._call([x[index.to_device(x.device)][0, ...] for x in self._inputs])
            outputs = pytree.tree_map(stored, ys)
            iteration.store(state)
            if self._inputs or pytree.tree_leaves(outputs):
                index += stride
        iteration.finish(self.count)
        return outputs


def scan(
    step: Callable[[T, Any], tuple[T, Any]],
    carry: T,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[T, Any]:
    """Call `carry, y = step(carry, x)` for each row of `xs`, or `length` times. Gives the last
    carry and the stacked `y`s.

    All are pytrees, and `xs` and `y` may be None. The carry's shapes and dtypes must not change.
    """
    loop, outer = _Scan(step, carry, xs, length), current_trace()
    if not loop.count:
        outputs = loop.empty()
    elif outer is None or current_tapes():  # a gradient needs the values of every step
        outputs = loop.unrolled(reverse)
    else:
        outputs = loop.traced(outer, reverse)
    return loop.carry.tree(), outputs
