"""What speed and other drivers depend on in emitted SPIR-V, which no software driver would show."""

import shutil
import subprocess
from array import array

import pytest

from anygpu._backends.vulkan._addressing import allow_overlap
from anygpu._backends.vulkan._emitter import emit
from anygpu._backends.vulkan._interface import Dialect
from anygpu._backends.vulkan._spirv import HEADER_WORDS, Access, Code, Decoration, Mode
from anygpu.lang import Buffer, barrier, f32, i32, local_id, shared, subgroup_sum, unroll
from anygpu.lang._arguments import Binding
from anygpu.lang._function import Function
from anygpu.lang._target import Target

ADDRESSES = Dialect(addresses=True, folds_identities=False)
DESCRIPTORS = Dialect(folds_identities=False)


class Floats:
    def _binding(self):
        return Binding(None, 0, 4096, f32)


def compiled(function, dialect, *arguments):
    target = Target(binding_alignment=1, subgroup_size=32)
    found = Function(function, checked=False).specialize(arguments, target, (64, 1, 1))
    return emit(found.kernel, dialect)


def instructions(code, *opcodes):
    """The operands of each instruction with one of these opcodes."""
    words, position, found = array("I", code), HEADER_WORDS, []
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        if opcode in opcodes:
            found.append(tuple(words[position + 1 : position + length]))
        position += length
    return found


def decorated(code, decoration):
    on_ids = [operands[1] for operands in instructions(code, Code.DECORATE)]
    on_members = [operands[2] for operands in instructions(code, Code.MEMBER_DECORATE)]
    return (on_ids + on_members).count(decoration)


def sum_of_products(out: Buffer[f32], x: Buffer[f32], y: Buffer[f32], row: i32):
    total = out[local_id()]
    for k in unroll(8):
        at = row * 1024 + 4 * (local_id() + 64 * k)
        for product in x.load(at, 4) * y.load(at, 4):
            total += product
    out[local_id()] = total


def test_unrolled_vector_loads_share_one_address_and_stay_16_bytes():
    code = compiled(sum_of_products, ADDRESSES, Floats(), Floats(), Floats(), 0)
    aligned = [load[3:] for load in instructions(code, Code.LOAD)]
    assert aligned.count((Access.ALIGNED, 16)) == 16
    assert len(instructions(code, Code.CONVERT_U_TO_PTR)) == 3


def test_sums_of_products_may_fuse():
    code = compiled(sum_of_products, ADDRESSES, Floats(), Floats(), Floats(), 0)
    assert len(instructions(code, Code.F_ADD)) == 32
    assert decorated(code, Decoration.NO_CONTRACTION) == 0


@pytest.mark.parametrize("dialect", [ADDRESSES, DESCRIPTORS])
def test_only_overlapping_buffers_stop_being_read_only(dialect):
    code = compiled(sum_of_products, dialect, Floats(), Floats(), Floats(), 0)
    assert decorated(code, Decoration.NON_WRITABLE) == 2
    assert decorated(code, Decoration.ALIASED) == 0
    in_place = allow_overlap(code, 0b011)
    assert decorated(in_place, Decoration.NON_WRITABLE) == 1
    assert decorated(in_place, Decoration.ALIASED) == (0 if dialect.addresses else 2)


def staged(out: Buffer[f32]):
    scratch = shared(f32, 256)
    scratch.store(4 * local_id(), out.load(4 * local_id(), 4))
    barrier()
    out.store(4 * local_id(), scratch.load(252 - 4 * local_id(), 4))


@pytest.mark.parametrize(("vector_shared", "stores"), [(True, 2), (False, 5)])
def test_shared_arrays_move_whole_vectors_where_that_is_safe(vector_shared, stores):
    code = compiled(staged, Dialect(vector_shared=vector_shared), Floats())
    assert len(instructions(code, Code.STORE)) == stores


def summed(out: Buffer[f32]):
    out[local_id()] = subgroup_sum(out[local_id()])


@pytest.mark.parametrize("offered", [False, True])
def test_subgroups_are_told_to_reconverge_where_the_device_offers_that(offered):
    for function, needs in [(summed, True), (staged, False)]:
        code = compiled(function, Dialect(reconverges=offered), Floats())
        modes = [operands[1] for operands in instructions(code, Code.EXECUTION_MODE)]
        assert (Mode.SUBGROUP_UNIFORM_CONTROL_FLOW in modes) == (offered and needs)
        assert (b"SPV_KHR_subgroup_uniform_control_flow" in code) == (offered and needs)


def test_code_that_reconverges_is_valid():
    """Lavapipe lacks the extension, so no kernel that runs there has it."""
    validator = shutil.which("spirv-val") or pytest.skip("spirv-val is not installed")
    code = compiled(summed, Dialect(reconverges=True), Floats())
    subprocess.run([validator, "--target-env", "vulkan1.1", "-"], input=code, check=True)
