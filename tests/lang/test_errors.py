"""Kernels that must not compile: what the message says, and which line it quotes."""

import importlib.util
import math
import runpy
import textwrap

import numpy as np
import pytest

import anygpu as ag
from anygpu.lang import Buffer, Const, f32, global_id, helper, i8, i32

pytestmark = pytest.mark.default_float32
HEADER = """\
import math
from anygpu.lang import *
kept, keep = [], lambda value: kept.append(value)
def plain(value):
    return 1 if value > 0 else 2
Tally = type("Tally", (), {"n": 0, "add": lambda self: setattr(self, "n", self.n + 1)})
def body(out: Buffer[f32], words: Buffer[u32], n: i32):
"""
# The line that must be quoted ends in "#".
FAULTS = {
    "name `missing` is not defined": "out[0] = missing #",
    "`try` is not part of": "try: #\n    pass\nfinally:\n    pass",
    "`:=` is not part of": "out[0] = (a := 1) #",
    "`a` is set in only one branch at line 8": "if n > 0:\n    a = 1\nout[0] = a #",
    "`a` has no one value after line 8": "if n:\n    a = 'x'\nelse:\n    a = 'y'\nout[0] = a #",
    "`a` gets no number before the loop": "for i in range(n):\n    a = i\nout[0] = a #",
    "`a` enters the loop as i32 and becomes f32": "a = 0\nfor i in range(n): #\n    a += out[i]",
    "`a` changes its length": "a = [0]\nwhile n: #\n    a = a + [1]",
    "used outside the `if` or loop": "if n:\n    keep(out[1])\nout[0] = kept[0] #",
    "`kept` is changed in place": "if n:\n    kept.append(1)\nout[0] = len(kept) #",
    "`t` is changed in place": "t = Tally()\nif n:\n    t.add()\nout[0] = t.n #",
    "`u` is changed in place": "u = [Tally()]\nfor i in range(n): #\n    u[0].add()",
    "`a` is changed in place": "a = []\nif n:\n    a.append(1)\nout[0] = len(a) #",
    "`b` is changed in place": "b = [[]]\nif n:\n    b[0].append(1)\nelse:\n    n = len(b[0]) #",
    "`c` is changed in place": "c = {}\nfor i in range(n): #\n    c.update(k=1)",
    "`b` shares a list that `a` changes": "a = b = [0]\na[0] = n\nout[0] = b[0] #",
    "`b` shares a list that `c` changes": "c = b = [0]\nc += [1]\nout[0] = len(b) #",
    "`b` shares a list that `d`": "d = b = [0]\nfor i in range(n):\n    d[0] += 1\nout[0] = b[0] #",
    "`b` shares a list that `e`": "e, b = [0], [0]\nwhile n: #\n    e[0] += b[0]\n    b = e",
    "`d` is changed in place": "d = iter([1, 2])\nfor i in range(n): #\n    out[i] = next(d)",
    "holds one list twice": "a = [[0] * 2] * 2\na[0][0] = n #",
    "`kept` belongs to the caller": "kept[0] = n #",
    "cannot be a key": "out[0] = {1: 5}.get(n, 0) #",
    "has no text while compiling": "print(n) #",
    "`is` cannot compare": "out[0] = (n > 0) is True #",
    "no `*` and no keyword": "for i in range(0, n, step=2): #\n    pass",
    "`i` gets no number": "for i in range(n):\n    pass\nout[0] = i #",
    "its length is a compile-time integer": "shared(f32, n) #",
    "a Scalar is a run-time number": "out[0] = n.sum() #",
    "u32 meets i32": "out[0] = words[0] % n #",
    "loops have no `else`": "while n: #\n    pass\nelse:\n    pass",
    "`range` takes integers": "for i in range(out[0]): #\n    pass",
    "step of `range` is zero": "for i in range(0, n, 0): #\n    pass",
    "`break` in an unrolled loop": "for i in unroll(3):\n    if n:\n        break #",
    "loop over a buffer with": "for value in out: #\n    pass",
    "a kernel returns nothing": "return n #",
    "`assert` takes a compile-time condition": "assert n > 0 #",
    "too narrow": "assert workgroup_size() > 999, 'too narrow' #",
    "mark the function @helper": "out[0] = plain(n) #",
    "needs a compile-time integer": "out[0] = [1, 2][n] #",
    "use the functions of anygpu.lang": "out[0] = math.sin(out[1]) #",
    "an index is an integer, not f32": "out[out[0]] = 1 #",
    "expected u32, got f32": "words[0] = out[0] #",
    "i32 meets u32": "out[0] = n + words[0] #",
    "4294967296 does not fit in i32": "out[0] = n + 2**32 #",
    "`&` takes integers, got f32": "out[0] = out[1] & 1 #",
    "cannot shift i32 by 32": "out[0] = n << 32 #",
    "integer division by zero": "out[0] = n // 0 #",
    "takes a compile-time exponent; use `power`": "out[0] = n ** n #",
    "write `out[row * columns + column]`": "out[n, 0] = 1 #",
    "write `out.load(start, 4)`": "a = out[n : n + 2] #",
    "write `out.size`": "a = len(out) #",
    "pass its extents as i32 parameters": "a = out.shape[0] #",
    "write `i32(rint(x))`": "a = round(out[0]) #",
    "as in `a = f64(...)`": "a = 0.0\nfor i in range(n): #\n    a += f64(out[i])",
    "index 4294967297 is outside 4 items": "shared(f32, 4)[2**32 + 1] = 1 #",
    "vectors of different lengths": "out.load(0, 2) + out.load(0, 4) #",
    "a power of two of elements, not 3": "out.load(0, 3) #",
    "index 4 is outside 4 items": "shared(f32, 4)[4] = 1 #",
    "pack f16 into u32": "shared(f16, 4) #",
    "atomic_or takes a buffer or shared array of i32 or u32": "atomic_or(out, 0, 1) #",
    "an axis is 0, 1 or 2": "global_id(3) #",
    "has no subgroups": "subgroup_sum(n) #",
    "has no matrix units": "matrix_fill(0.0) #",
    "ZeroDivisionError: division by zero": "out[0] = 1 / 0 #",
}


def failure(source, folder):
    path = folder / "user.py"
    path.write_text(HEADER + textwrap.indent(source, "    ") + "\n")
    spec = importlib.util.spec_from_file_location("user", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    out, words = (ag.empty(8, dtype=dtype, device="cpu+floor") for dtype in ("f4", "u4"))
    with pytest.raises(ag.KernelError) as caught:
        ag.kernel(module.body)(out, words, 1, threads=1)
    return str(caught.value), path


@pytest.mark.parametrize("words", FAULTS)
def test_the_message_and_its_line(words, tmp_path):
    message, path = failure(FAULTS[words], tmp_path)
    lines = path.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith("#"))
    cause, *place = message.splitlines()
    assert words in cause
    assert place == [f'  File "{path}", line {number}, in body', f"    {lines[number - 1].strip()}"]


def test_too_much_shared_memory(tmp_path):
    message, _ = failure("shared(f32, 5000)[n] = 1", tmp_path)
    assert message == "kernel body needs 20000 bytes of shared memory; the limit is 16384"


@helper
def inner(value):
    return math.floor(value)


@ag.kernel
def outer(out: Buffer[f32], count: i32 = 1, choice: Const[int] = 0):
    if global_id() < count:
        out[0] = inner(out[1])


@pytest.fixture
def out():
    return ag.empty(4, device="cpu")


def test_each_call_on_the_way_is_quoted(out):
    with pytest.raises(ag.KernelError) as caught:
        outer(out, threads=1)
    quoted = str(caught.value).splitlines()[2::2]
    assert quoted == ["    return math.floor(value)", "    out[0] = inner(out[1])"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: outer([1.0], threads=1), TypeError, "`out`: expected an anygpu array, got list"),
        (lambda x: outer(x.astype("i4"), threads=1), TypeError, "array of f32, got int32"),
        (lambda x: outer(x, 0.5, threads=1), TypeError, "`count`: 0.5 is no i32"),
        (lambda x: outer(x, 2**31, threads=1), TypeError, "2147483648 is no i32"),
        (lambda x: outer(x, choice=[], threads=1), TypeError, "Const argument is unhashable"),
        (lambda x: outer(x, size=3, threads=1), TypeError, "outer: .* argument 'size'"),
        (lambda x: outer(x), TypeError, "either threads=, or groups= and workgroup="),
        (lambda x: outer(x, threads=-1), ValueError, "threads takes one to three sizes"),
        (lambda x: outer(x, threads=4 / 2), TypeError, "threads takes integers"),
        (lambda x: outer(x[::2], threads=1), ValueError, "takes contiguous arrays"),
        (lambda x: inner(1.0), ag.KernelError, "only works inside a kernel"),
    ],
)
def test_a_wrong_call(out, call, error, message):
    with pytest.raises(error, match=message):
        call(out)


@pytest.mark.parametrize(
    ("annotation", "error", "message"),
    [
        (int, ag.KernelError, "parameter `n` needs an annotation"),
        (i8, ag.KernelError, "`n` cannot be i8; use i32"),
        (Buffer[ag.float64], TypeError, "expected an array of f64, got float32"),
        (Buffer[np.int8], TypeError, "expected an array of i8, got float32"),
    ],
)
def test_a_wrong_annotation(out, annotation, error, message):
    def bare(out: Buffer[f32], n: annotation):
        pass

    with pytest.raises(error, match=message):
        ag.kernel(bare)(out, out, threads=1)


def test_a_function_without_source(out):
    names = {"Buffer": Buffer, "f32": f32}
    exec("def typed(out: Buffer[f32]): pass", names)
    with pytest.raises(ag.KernelError, match="source of typed cannot be found"):
        ag.kernel(names["typed"])(out, threads=1)


def test_a_kernel_is_compiled_from_the_source_that_was_imported(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(
        "import anygpu as ag\nfrom anygpu.lang import Buffer, f32\n"
        "@ag.kernel\ndef fill(out: Buffer[f32]):\n    out[0] = 1.0\n"
    )
    fill = runpy.run_path(str(path))["fill"]
    path.write_text("# a new line\n" + path.read_text().replace("1.0", "2.0"))
    out = ag.zeros(1, device="cpu")
    fill(out, threads=1)
    assert out.item() == 1.0
