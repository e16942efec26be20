"""Write the ctypes declarations that the Vulkan backend uses, from Khronos's registry.

The backend's source is the list of what is wanted: each `vk.Name`, `vk.CONSTANT` and `.vkCommand`
in it, with the structures that those contain. Run this after using a new one. With `--check`,
nothing is written, and the exit status says whether the file is current.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vulkan_object import get_vulkan_object  # type: ignore[import-untyped]

BACKEND = Path(__file__).resolve().parent.parent / "src/anygpu/_backends/vulkan"
OUTPUT = BACKEND / "_bindings.py"

SCALARS = {
    "char": "c_char",
    "float": "c_float",
    "size_t": "c_size_t",
    "double": "c_double",
    "int32_t": "c_int32",
    "int64_t": "c_int64",
    "uint8_t": "c_uint8",
    "uint32_t": "c_uint32",
    "uint64_t": "c_uint64",
    "VkBool32": "c_uint32",
    "VkDeviceAddress": "c_uint64",
    "VkDeviceSize": "c_uint64",
}

PREAMBLE = '''\
"""Vulkan declarations. Written by scripts/generate_vulkan_bindings.py; do not edit."""

# fmt: off
from ctypes import (
{imports}
)
from typing import Any, ClassVar


class Extensible(Structure):
    """A structure that starts with its own type and a pointer to the next."""

    TYPE: ClassVar[int]

    def __init__(self, **fields: Any) -> None:
        super().__init__(sType=self.TYPE, **fields)
'''


def wrapped(items: Iterable[str], indent: int) -> str:
    """Comma-separated items, as many to a line as fit."""
    text = " ".join(f"{item},".replace(" ", "\0") for item in items)
    margin = " " * indent
    lines = textwrap.fill(
        text, 100, initial_indent=margin, subsequent_indent=margin, break_long_words=False
    )
    return lines.replace("\0", " ")


class Generator:
    def __init__(self, names: set[str]) -> None:
        self.registry = registry = get_vulkan_object()
        self.wanted = {f"Vk{name}" for name in names}
        self.numbers = {name: constant.value for name, constant in registry.constants.items()}
        members = [field for enum in registry.enums.values() for field in enum.fields]
        members += [flag for bitmask in registry.bitmasks.values() for flag in bitmask.flags]
        for member in members:
            self.numbers.update(dict.fromkeys([member.name, *member.aliases], member.value))
        self.structures: dict[str, str] = {}

    def value_type(self, name: str) -> str:
        registry = self.registry
        if name in SCALARS:
            return SCALARS[name]
        if name in registry.handles:
            return "c_void_p" if registry.handles[name].dispatchable else "c_uint64"
        if name in registry.enums:
            return "c_int32"
        if flags := registry.flags.get(name) or registry.bitmasks.get(name):
            return f"c_uint{flags.bitWidth}"
        return self.structure(name)

    def member_type(self, member: Any) -> str:
        if not member.pointer:
            kind = self.value_type(member.type)
            for size in reversed(member.fixedSizeArray):
                kind += f" * {self.numbers.get(size, size)}"
            return kind
        if member.type == "char":
            return "c_char_p" if member.fullType.count("*") == 1 else "POINTER(c_char_p)"
        unused = member.type in self.registry.structs and member.type not in self.wanted
        if member.type == "void" or unused:
            return "c_void_p"
        return f"POINTER({self.value_type(member.type)})"

    def structure(self, name: str) -> str:
        """Declares a structure after those that it contains, and returns its Python name."""
        short = name.removeprefix("Vk")
        if name not in self.structures:
            found = self.registry.structs[name]
            fields = [f'("{member.name}", {self.member_type(member)})' for member in found.members]
            base = "Extensible" if found.sType else "Union" if found.union else "Structure"
            head = f"class {short}({base}):\n"
            if found.sType:
                head += f"    TYPE = {self.numbers[found.sType]}\n"
            self.structures[name] = f"{head}    _fields_ = (\n{wrapped(fields, 8)}\n    )\n"
        return short

    def command(self, name: str) -> str:
        found = self.registry.commands[name]
        result = {"void": "None", "PFN_vkVoidFunction": "c_void_p"}.get(found.returnType)
        kinds = [result or self.value_type(found.returnType)]
        kinds += ["c_void_p" if p.pointer else self.value_type(p.type) for p in found.params]
        line = f'    "{name}": ({", ".join(kinds)}),'
        return line if len(line) <= 100 else f'    "{name}": (\n{wrapped(kinds, 8)}\n    ),'


def generate() -> str:
    files = [path for path in BACKEND.glob("*.py") if path != OUTPUT]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    names = set(re.findall(r"\bvk\.(\w+)", source)) - {"COMMANDS", "RESULTS", "Extensible"}
    commands = sorted(set(re.findall(r"\.(vk[A-Z]\w+)", source)))
    generator = Generator(names)

    constants = []
    for name in sorted(names):
        if name.isupper():
            constants.append(f"{name} = {generator.numbers[f'VK_{name}']}\n")
        else:
            generator.structure(f"Vk{name}")
    errors = [
        f'{field.value}: "{field.name}"'
        for field in generator.registry.enums["VkResult"].fields
        if field.value < 0 and not field.extensions
    ]
    signatures = "\n".join(generator.command(name) for name in commands)
    body = "\n\n".join(
        [
            "".join(constants),
            *generator.structures.values(),
            f"RESULTS = {{\n{wrapped(errors, 4)}\n}}\n\n"
            "# The result's type, then each parameter's.\n"
            f"COMMANDS: dict[str, tuple[Any, ...]] = {{\n{signatures}\n}}\n",
        ]
    )
    used = [
        "POINTER",
        "Structure",
        "Union",
        *sorted(set(re.findall(r"\bc_\w+", body)), key=natural_order),
    ]
    return PREAMBLE.format(imports="\n".join(f"    {name}," for name in used)) + "\n\n" + body


def natural_order(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :] or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    text = generate()
    if not check:
        OUTPUT.write_text(text, encoding="utf-8")
    elif OUTPUT.read_text(encoding="utf-8") != text:
        sys.exit(f"{OUTPUT.name} is out of date: run scripts/{Path(__file__).name}")


if __name__ == "__main__":
    main()
