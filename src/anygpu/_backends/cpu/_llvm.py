"""All use of llvmlite: text to object code, and object code to an address in this process."""

import functools
import hashlib
import os
import re
import threading
from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]

from anygpu._backends.cpu._host import has_arm_dot_product
from anygpu._backends.cpu._isa import Isa
from anygpu._errors import DeviceError

VERSION = ".".join(map(str, llvm.llvm_version_info))
SYMBOL_LENGTH = 33
# `vpternlog` is an EVEX prefix of four bytes and then this opcode.
_TERNARY_LOGIC = re.compile(rb"\x62(?=(.)(.)(.)\x25)", re.DOTALL)
_lock = threading.Lock()
_addresses: dict[str, int] = {}


@functools.cache
def host() -> Isa:
    triple = llvm.get_process_triple()
    if os.name == "nt":
        triple += "-elf"  # the only object format that the loader takes there
    features = llvm.get_host_cpu_features()
    present = {name for name, is_present in features.items() if is_present}
    if triple.startswith(("arm64", "aarch64")) and has_arm_dot_product():
        present.add("dotprod")  # LLVM may leave it out of its list
    return Isa(triple, llvm.get_host_cpu_name(), frozenset(present), frozenset(features) - present)


def _new_machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # On Windows a large frame calls the system's `__chkstk`. A relative call to it would need a
    # table of addresses, for which the loader reserves no room: it would end the process.
    reloc, model = ("static", "large") if "windows" in isa.triple else ("pic", "small")
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        cpu=isa.processor, features=isa.feature_list, opt=2, reloc=reloc, codemodel=model
    )


_machine = functools.cache(_new_machine)


def _optimised(text: str, isa: Isa) -> Any:
    machine = _machine(isa)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # The text is vector code already, so all that it needs is tidying.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return module


def assembly(text: str, isa: Isa) -> str:
    """What `compile_function` would produce, for reading."""
    with _lock:
        return str(_machine(isa).emit_assembly(_optimised(text, isa)))


def compile_function(text: str, entry: str, isa: Isa) -> bytes:
    """Object code for `load_function`. Its symbol is unique, because all code shares one loader."""
    symbol = "f" + hashlib.sha256(f"{isa}\n{text}".encode()).hexdigest()[: SYMBOL_LENGTH - 1]
    with _lock:
        module = _optimised(text.replace(f"@{entry}(", f"@{symbol}("), isa)
        return symbol.encode() + bytes(_machine(isa).emit_object(module))


def may_be_miscompiled(code: bytes, isa: Isa) -> bool:
    """LLVM can give a merge-masked `vpternlog` the wrong truth table (llvm-project#157929).

    It makes that rare instruction of a choice between `x` and `x & C | y & ~C`.
    """
    return isa.has_avx512 and any(
        table[0] & 7 == 3 and prefix[0] & 3 == 1 and masking[0] & 7 and not masking[0] & 0x80
        for table, prefix, masking in _TERNARY_LOGIC.findall(code)
    )


@functools.cache
def _loader() -> Any:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise DeviceError(f"this system forbids running generated code: {error}") from error
    # llvmlite's own memory manager keeps an object's sections close, as the small code model needs.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()), use_lmm=True)


def load_function(code: bytes) -> int:
    """The address of the function, which stays valid for the life of the process."""
    symbol = code[:SYMBOL_LENGTH].decode()
    with _lock:
        if symbol not in _addresses:
            _loader().add_object_file(llvm.ObjectFileRef.from_data(code[SYMBOL_LENGTH:]))
            _addresses[symbol] = _loader().get_function_address(symbol)
        return _addresses[symbol]


if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would inherit LLVM half way through it.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
