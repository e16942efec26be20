"""The kernel for a fused group that uses its own reductions, as softmax and layer norm do.

A team of invocations takes one row. It folds the row once for each stage, and then stores the
outputs. A short row stays in registers throughout; a long one is read again, from the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu._compiler import fused_io
from anygpu._compiler.formula import Formula, Known, Lowering, needed
from anygpu._compiler.nodes import Sweep
from anygpu._compiler.terms import Output
from anygpu._core.layout import Shape
from anygpu._integers import ceil_div
from anygpu._ops.reduce.reduction_kernels import State, entered, merged
from anygpu._ops.sizing import full_workgroup, power_of_two, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu.lang import Const, group_id, helper, i32, local_id, select, unroll, workgroup_size

_SHORT_ROW, _LONGEST_ROW = 1 << 14, 1 << 17
_USUAL_TURNS, _MOST_TURNS = 4, 8  # runs in the registers of one invocation
_MOST_UNROLLED_STEPS = 2048


def fits_one_team(device: Device, sweep: Sweep) -> bool:
    """A few long rows would leave most of a device idle, and lose accuracy in a CPU's few lanes."""
    enough = not simd_lanes(device) and sweep.outer >= 2 * device.capabilities.compute_units
    return sweep.length <= (_LONGEST_ROW if enough else _SHORT_ROW)


class _Stage(NamedTuple):
    per_row: tuple[int, ...]  # the steps that are the same along a row, and can be known by now
    folded: tuple[int, ...]


class _Plan(NamedTuple):
    stages: tuple[_Stage, ...]
    team: int
    width: int
    turns: int  # that stay in registers; 0 for a loop


class _Row:
    """One invocation's share of a row."""

    def __init__(self, formula: Formula, plan: _Plan, row: int, lane: int, runs: int) -> None:
        self.formula, self.plan, self.row, self.lane, self.runs = formula, plan, row, lane, runs
        self.per_row: Known = {}
        self.turns: list[Known] = [{} for _ in range(plan.turns)]

    def at(self, run: int, wanted: Sequence[int], known: Known) -> list[list[Any]]:
        width = self.plan.width
        known.update({step: values * width for step, values in self.per_row.items()})
        return self.formula.compute(wanted, self.row, run * width, width, known)

    def advance(self, stage: _Stage) -> None:
        self.formula.compute(stage.per_row, self.row, 0, 1, self.per_row)
        steps = [self.formula.steps[at] for at in stage.folded]
        if steps:
            folds = [step.what for step in steps]
            states = self._states(folds, [step.operands[0] for step in steps])
            for at, fold, state in zip(stage.folded, folds, states, strict=True):
                self.per_row[at] = [fold.result(fold.across(state, self.plan.team))]

    def _with_run(
        self, states: list[State], folds: list[Any], wanted: list[int], run: int, known: Known
    ) -> list[State]:
        values = self.at(run, wanted, known)
        return merged(folds, states, entered(folds, values, run * self.plan.width))

    @helper
    def _states(self, folds: list[Any], wanted: list[int]) -> list[State]:
        states, team = [fold.start(0) for fold in folds], self.plan.team
        for turn, known in enumerate(self.turns):
            # No branch, so that all loads are in flight together and their values outlive it.
            run = turn * team + self.lane
            new = self._with_run(states, folds, wanted, min(run, self.runs - 1), known)
            states = _selected(run < self.runs, new, states)
        if not self.turns:
            whole = self.runs - self.runs % team
            for start in range(0, whole, team):
                states = self._with_run(states, folds, wanted, start + self.lane, {})
            if team > 1 and whole + self.lane < self.runs:
                states = self._with_run(states, folds, wanted, whole + self.lane, {})
        return states

    @helper
    def store(self) -> None:
        formula, (_, team, width, _) = self.formula, self.plan
        full = [(at, which) for at, which in formula.stores if formula.is_along_rows(which)]
        wanted = [at for at, _ in full]

        def put(run: int, values: list[list[Any]]) -> None:
            for (_, which), own in zip(full, values, strict=True):
                formula.store(which, self.row, run * width, own)

        if full and self.turns:
            runs = [turn * team + self.lane for turn in range(len(self.turns))]
            found = [
                self.at(min(run, self.runs - 1), wanted, known)
                for run, known in zip(runs, self.turns, strict=True)
            ]
            for turn in unroll(len(runs)):
                if runs[turn] < self.runs:
                    put(runs[turn], found[turn])
        elif full:
            whole = self.runs - self.runs % team
            for start in range(0, whole, team):
                put(start + self.lane, self.at(start + self.lane, wanted, {}))
            if team > 1 and whole + self.lane < self.runs:
                put(whole + self.lane, self.at(whole + self.lane, wanted, {}))
        if self.lane == 0:
            for at, which in formula.stores:
                if not formula.is_along_rows(which):
                    formula.store(which, self.row, 0, self.per_row[at])


def _selected(test: bool, new: list[State], old: list[State]) -> list[State]:
    return [
        tuple(select(test, a, b) for a, b in zip(*pair, strict=True))
        for pair in zip(new, old, strict=True)
    ]


@Kernel
def _staged_rows(formula: Formula, rows: i32, runs: i32, plan: Const[_Plan]) -> None:
    own = group_id() * (workgroup_size() // plan.team) + local_id() // plan.team
    row = _Row(formula, plan, min(own, rows - 1), local_id() % plan.team, runs)
    for stage in plan.stages:
        row.advance(stage)
    if own < rows:
        row.store()


def _stages(formula: Formula) -> tuple[_Stage, ...]:
    steps = formula.steps
    levels: list[int] = []
    varies: list[bool] = []
    for step in steps:
        is_folded, is_leaf = step.kind == "folded", step.kind in ("input", "gather", "inside")
        levels.append(max((levels[at] for at in step.operands), default=0) + is_folded)
        own = is_leaf and formula.is_along_rows(step.what)
        varies.append(not is_folded and (own or any(varies[at] for at in step.operands)))
    folded = [at for at, step in enumerate(steps) if step.kind == "folded"]
    # What only one branch of a join needs may not be loaded outside that branch.
    sure = needed(steps, [*folded, *(at for at, _ in formula.stores)])
    return tuple(
        _Stage(
            tuple(at for at in sure if levels[at] == level and not varies[at]),
            tuple(at for at in folded if levels[at] == level + 1),
        )
        for level in range(max(levels) + 1)
    )


def staged_rows(shape: Shape, sweep: Sweep, stores: Sequence[Output]) -> Command:
    device, split = stores[0].array.device, fused_io.row_axes(shape, sweep.outer)
    assert split is not None
    formula, _ = Lowering(shape, (), stores).formula(split)
    workgroup, lanes = full_workgroup(device), simd_lanes(device)
    width = 1 if lanes else math.gcd(sweep.length, formula.width)
    runs = sweep.length // width
    if lanes:
        team, turns = lanes if runs >= lanes // 2 else 1, 0
    else:
        team = min(power_of_two(ceil_div(runs, _USUAL_TURNS)), workgroup)
        turns = power_of_two(ceil_div(runs, team))
        if turns > _MOST_TURNS or turns * width * len(formula.steps) > _MOST_UNROLLED_STEPS:
            team, turns = min(power_of_two(runs), workgroup), 0
    stages = _stages(formula)
    return _staged_rows(
        *(formula, sweep.outer, runs, _Plan(stages, team, width, turns)),
        groups=ceil_div(sweep.outer * team, workgroup),
        workgroup=workgroup,
        work=math.prod(shape) * (8 + len(formula.steps)) * len(stages),
    )
