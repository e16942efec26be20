"""Runs a case on a device, eagerly and under `jit`, and judges the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from anygpu._checks.case import Built, Case, Dense, Draw
from anygpu._checks.guards import guarded
from anygpu._checks.placing import VIEWS, Placed
from anygpu._compiler.jit import Jitted
from anygpu._core import dtypes
from anygpu._core.compare import nmse
from anygpu._core.default_float import local_default_float
from anygpu._errors import DeviceLostError
from anygpu._runtime.devices import Device


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""  # what went wrong, or what the device lacks
    nmse: float = 0.0  # the worst of all runs
    error: Exception | None = None


class _Mismatch(Exception):
    def __init__(self, text: str, nmse: float = math.inf) -> None:
        super().__init__(text)
        self.nmse = nmse


def _values(given: Any) -> Any:
    return given.values if isinstance(given, Built | Dense) else given


def _widened(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    inexact = value.dtype in dtypes.ELEMENT and dtypes.is_inexact(value.dtype)
    return _in_double(value) if inexact else value.copy()


def _in_double(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if dtypes.is_complex(values.dtype) else np.float64)


def _kind(values: NDArray[Any]) -> str:
    return (
        "exact" if values.dtype.kind in "biu" else "complex" if np.iscomplexobj(values) else "real"
    )


def _as_list(results: Any) -> list[Any]:
    if results is None:
        return []
    return list(results) if isinstance(results, tuple | list) else [results]


def _lacking(case: Case, device: Device) -> str | None:
    absent = [name for name in case.needs if not getattr(device.target, name)]
    return f"needs {absent[0]}" if absent else None


def _expected(case: Case, inputs: Sequence[Any]) -> tuple[list[Any], list[NDArray[Any]]]:
    """The inputs as the reference leaves them, and its results."""
    final = [_widened(_values(given)) for given in inputs]
    with np.errstate(all="ignore"):
        return final, [np.asarray(result) for result in _as_list(case.reference(*final))]


class _Trial:
    """A case's inputs and expected results, to be run several ways."""

    def __init__(self, case: Case, inputs: Sequence[Any], device: Device) -> None:
        self.case, self.inputs, self.device = case, inputs, device
        self.final, self.wanted = _expected(case, inputs)
        self.worst = 0.0

    def run(self, view: str, jit: bool) -> None:
        with guarded(self.device) as guards, local_default_float(dtypes.float32):
            others = {
                index: given.build(self.device) if isinstance(given, Built) else given
                for index, given in enumerate(self.inputs)
                if not isinstance(given, np.ndarray | Dense)
            }

            def call(arrays: dict[int, Any]) -> Any:
                merged = arrays | others
                return self.case.call(*[merged[index] for index in range(len(merged))])

            if jit:
                jitted = Jitted(call)
                self._call(jitted, view)
                self._call(jitted, view)  # a replay, on whatever the first call left in scratch
                count, most = len(jitted._last_plan.commands), self.case.launches
                if view == "dense" and most is not None and count > most:
                    raise _Mismatch(f"took {count} launches, not {most}", self.worst)
            else:
                self._call(call, view)
            if breach := guards.breach():
                raise _Mismatch(breach)

    def _call(self, function: Callable[[dict[int, Any]], Any], view: str) -> None:
        placed = {
            index: Placed(
                _values(given), "dense" if isinstance(given, Dense) else view, self.device
            )
            for index, given in enumerate(self.inputs)
            if isinstance(given, np.ndarray | Dense)
        }
        results = _as_list(function({index: place.array for index, place in placed.items()}))
        if len(results) != len(self.wanted):
            raise _Mismatch(f"gave {len(results)} results, not {len(self.wanted)}")
        if self.case.dtype is not None and results[0].dtype != self.case.dtype:
            raise _Mismatch(f"gave {results[0].dtype}, not {np.dtype(self.case.dtype)}")
        for number, (result, wanted) in enumerate(zip(results, self.wanted, strict=True)):
            self._compare(f"result {number}", np.asarray(result), wanted, self.case.limit)
        for index, place in placed.items():
            values, gaps_intact = place.read()
            if not gaps_intact:
                raise _Mismatch(f"wrote between the elements of input {index}")
            updated = nmse(_values(self.inputs[index]), self.final[index]) > 0
            self._compare(f"input {index}", values, self.final[index], self.case.limit * updated)

    def _compare(self, what: str, got: NDArray[Any], wanted: NDArray[Any], limit: float) -> None:
        if got.shape != wanted.shape:
            raise _Mismatch(f"{what} has shape {got.shape}, not {wanted.shape}")
        if _kind(got) != _kind(wanted):
            raise _Mismatch(f"{what} is {got.dtype}, where the reference gives {wanted.dtype}")
        error = nmse(got, wanted)
        self.worst = max(self.worst, error)
        if error > limit:
            with np.errstate(all="ignore"):
                a, b = _in_double(got), _in_double(wanted)
                apart = np.where((a == b) | np.isnan(a) & np.isnan(b), 0, abs(a - b))
            at = tuple(map(int, np.unravel_index(np.argmax(apart), got.shape)))
            raise _Mismatch(
                f"{what} has NMSE {error:.1e}, over {limit:.0e}; "
                f"at {at} it is {got[at]}, not {wanted[at]}",
                error,
            )


def run_case(case: Case, device: Device, thorough: bool = False) -> Outcome:
    """Contiguous inputs both ways, and one kind of view; if `thorough`, every kind both ways."""
    inputs = case.inputs(Draw(case.seed))
    if reason := _lacking(case, device):
        return Outcome(case, "skipped", reason)
    ways = [("dense", False), ("dense", True), (VIEWS[case.seed % len(VIEWS)], False)]
    if thorough:
        ways = [(view, jit) for view in ("dense", *VIEWS) for jit in (False, True)]
    trial = _Trial(case, inputs, device)
    for view, jit in ways:
        if jit and not case.traceable:
            continue
        way = f"{'under jit' if jit else 'eager'}, {view} inputs"
        try:
            trial.run(view, jit)
        except _Mismatch as mismatch:
            return Outcome(case, "failed", f"{way}: {mismatch}", mismatch.nmse)
        except DeviceLostError:
            raise
        except Exception as error:  # one broken operator must not hide the rest
            text = f"{way}: {type(error).__name__}: {error}"
            return Outcome(case, "failed", text, math.inf, error)
    return Outcome(case, "passed", nmse=trial.worst)


def reference_error(
    case: Case, inputs: Sequence[Any], arguments: Sequence[Any], results: Any
) -> float:
    """The worst NMSE of one call's results; of its first argument, if it works in place."""
    final, wanted = _expected(case, inputs)
    pairs = list(zip(_as_list(results), wanted, strict=True)) or [(arguments[0], final[0])]
    return max(nmse(np.asarray(got), right) for got, right in pairs)
