"""A kernel as an LLVM module: the loops over workgroups and subgroups, around its body.

The function is `void (ptr arguments, ptr scratch, i64 begin, i64 end)`, and runs the workgroups
from `begin` up to `end`, with x fastest. Its arguments are the grid's width and height (i64), a
pointer for each buffer, the scalars, and a pointer to its stop flag if it may be endless.
"""

from typing import NamedTuple

from anygpu._backends.cpu import _barriers as barriers
from anygpu._backends.cpu._access import aligned
from anygpu._backends.cpu._arithmetic import ELEMENTS
from anygpu._backends.cpu._divergence import scalar_type
from anygpu._backends.cpu._flow import Body
from anygpu._backends.cpu._isa import Isa
from anygpu._backends.cpu._shapes import LANES
from anygpu._backends.cpu._text import Text
from anygpu._integers import ceil_div
from anygpu.lang import _ir as ir

ENTRY = "kernel"
_GUESSED_ITERATIONS = 32
_ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module(NamedTuple):
    text: str
    scratch_bytes: int
    cost: int  # a guess at the statements that one workgroup executes


def emit(kernel: ir.Kernel, isa: Isa) -> Module:
    text = Text(isa)
    body = Body(text, kernel)
    subgroups = ceil_div(kernel.workgroup, LANES)
    shared_bytes, frame_bytes = body.accesses.shared_bytes, body.accesses.private_bytes
    if body.resumes:
        state_offset = aligned(barriers.split(text, body.resumes, frame_bytes))
        frame_stride = state_offset + 64
        scratch_bytes = shared_bytes + subgroups * frame_stride
        enter, leave = _in_turns(body.resumes, state_offset)
    else:
        frame_stride, scratch_bytes = 0, shared_bytes + frame_bytes
        enter, leave = "br label %start", "finished:\n  br label %next_subgroup"
    cells = "\n  ".join(f"{cell.name} = alloca {cell.kind}" for cell in text.cells)
    blocks = "\n".join("\n  ".join([f"{block.label}:", *block.lines]) for block in text.blocks)
    helpers = "\n".join(text.globals.values())
    module = f"""target triple = "{isa.triple}"
define void @{ENTRY}(ptr noalias %arguments, ptr noalias align 64 %scratch,
    i64 %begin, i64 %end) #0 {{
entry:
  %waiting = alloca i1
  {cells}
  {_read_arguments(kernel)}
  %begin_x = urem i64 %begin, %width
  %begin_row = udiv i64 %begin, %width
  %begin_y = urem i64 %begin_row, %height
  %begin_z = udiv i64 %begin_row, %height
  br label %group
group:
  %number = phi i64 [%begin, %entry], [%next_number, %next_group]
  %wide_x = phi i64 [%begin_x, %entry], [%next_x, %next_group]
  %wide_y = phi i64 [%begin_y, %entry], [%next_y, %next_group]
  %wide_z = phi i64 [%begin_z, %entry], [%next_z, %next_group]
  %x = trunc i64 %wide_x to i32
  %y = trunc i64 %wide_y to i32
  %z = trunc i64 %wide_z to i32
  br label %round
round:
  %resuming = phi i1 [false, %group], [true, %next_round]
  store i1 false, ptr %waiting
  br label %subgroup
subgroup:
  %turn = phi i32 [0, %round], [%next_turn, %next_subgroup]
  %first = mul i32 %turn, {LANES}
  %wide_turn = zext i32 %turn to i64
  %frames = getelementptr i8, ptr %scratch, i64 {shared_bytes}
  %frame = getelementptr [{frame_stride} x i8], ptr %frames, i64 %wide_turn
  {enter}
{blocks}
{leave}
next_subgroup:
  %next_turn = add i32 %turn, 1
  %more_turns = icmp ult i32 %next_turn, {subgroups}
  br i1 {"%more_turns" if subgroups > 1 else "false"}, label %subgroup, label %next_round
next_round:
  %more_rounds = load i1, ptr %waiting
  br i1 %more_rounds, label %round, label %next_group
next_group:
  %stepped_x = add i64 %wide_x, 1
  %row_ends = icmp eq i64 %stepped_x, %width
  %next_x = select i1 %row_ends, i64 0, i64 %stepped_x
  %step_y = zext i1 %row_ends to i64
  %stepped_y = add i64 %wide_y, %step_y
  %plane_ends = icmp eq i64 %stepped_y, %height
  %next_y = select i1 %plane_ends, i64 0, i64 %stepped_y
  %step_z = zext i1 %plane_ends to i64
  %next_z = add i64 %wide_z, %step_z
  %next_number = add i64 %number, 1
  %more_groups = icmp ult i64 %next_number, %end
  br i1 %more_groups, label %group, label %done
done:
  ret void
}}
{helpers}
attributes #0 = {{ {_ATTRIBUTES} }}
"""
    return Module(module, scratch_bytes, min(subgroups * _cost(kernel.body) + 1, 1 << 40))


def _read_arguments(kernel: ir.Kernel) -> str:
    fields = [("width", "i64", 8), ("height", "i64", 8)]
    fields += [(f"buffer{place}", "ptr", 8) for place in range(len(kernel.buffers))]
    for place, scalar in enumerate(kernel.scalars):
        fields.append((f"scalar{place}", ELEMENTS[scalar_type(scalar)], 4))
    if ir.may_be_endless(kernel):
        fields.append(("interrupted", "ptr", 8))
    lines, offset = [], 0
    for name, kind, size in fields:
        lines.append(f"%{name}_at = getelementptr i8, ptr %arguments, i64 {offset}")
        lines.append(f"%{name} = load {kind}, ptr %{name}_at, align 4")
        offset += size
    return "\n  ".join(lines)


def _in_turns(resumes: list[str], state_offset: int) -> tuple[str, str]:
    """How a subgroup takes up its work where it stopped, and how it gives way."""
    cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(resumes, 1))
    enter = f"""%state = getelementptr i8, ptr %frame, i64 {state_offset}
  br i1 %resuming, label %resume, label %start
resume:
  %stopped_at = load i32, ptr %state
  switch i32 %stopped_at, label %next_subgroup [{cases}]"""
    leave = """paused:
  store i1 true, ptr %waiting
  br label %next_subgroup
finished:
  store i32 0, ptr %state
  br label %next_subgroup"""
    return enter, leave


def _cost(block: ir.Block) -> int:
    cost = len(block)
    for statement in block:
        if isinstance(statement, ir.If):
            cost += max(_cost(statement.then), _cost(statement.otherwise))
        elif isinstance(statement, ir.Call):
            cost += len(statement.routine.body)
        elif isinstance(statement, ir.Loop):
            cost += _GUESSED_ITERATIONS * _cost(statement.body)
    return cost
