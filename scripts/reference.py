"""Write the tables of docs/reference.md from the docstrings."""

import inspect
import runpy
from pathlib import Path

import numpy as np

import anygpu as ag

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
public_names = runpy.run_path(str(Path(__file__).with_name("public_names.py")))["public_names"]

# For values that cannot carry a docstring of their own.
SUMMARIES = {
    "newaxis": "`None`, which in an index adds an axis.",
    "LinAlgError": "NumPy's own, for a matrix that does not suit the call.",
    "TYPES": f"The names of the formats: {', '.join(ag.quant.TYPES)}.",
    "Const": "`Const[int]` and the like annotate a parameter whose value is compiled in.",
    "Bytes": "A contiguous NumPy vector of `uint8`.",
    "COUNTER": "The place of the draw counter among a row's sampling settings.",
    "SETTINGS_WORDS": "The length of a row's sampling settings.",
    "EDIT": "The NumPy dtype of one change to a logit: a token, a divisor and an offset.",
    "NO_TOKEN": "What is sampled from a row that holds NaN, or in which every token is banned.",
    "Compiled": "What `jit` gives: the function, with a method `compile`.",
    "ir": "The module below.",
    "Block": "A list of statements.",
    "Operand": "A `Value` or a `Constant`.",
    "Statement": "Any of the statements.",
}


def summary(entry):
    value = entry.value
    if entry.summary or entry.signature:
        return entry.summary
    if inspect.isclass(value) and issubclass(value, np.generic):
        return "The dtypes. They are NumPy's own, and calling one gives a NumPy number."
    if isinstance(value, float):
        return "Python floats."
    if type(value).__module__.startswith(("anygpu.lang", "anygpu._numpy")):
        return inspect.getdoc(type(value)).split("\n\n")[0]
    is_numpys = value is getattr(np, entry.name, NotImplemented)
    return SUMMARIES.get(entry.name, "NumPy's own." * is_numpys)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def class_rows(entry):
    members = [member for member in entry.members if not member.name.startswith("_")]
    plain = [member.name for member in members if member.is_field and not member.summary]
    yield (
        f"{entry.name}{entry.signature}",
        f"{summary(entry)} Has {code(plain)}." * bool(plain) or summary(entry),
    )
    for member in members:
        if member.signature.startswith("(*arguments"):
            yield f"{entry.name}.{member.name}", "As the functions of these names."
        elif member.name not in plain:
            yield f"{entry.name}.{member.name}{member.signature}", member.summary


def rows(entries):
    """Each summary, with the calls that it describes. Aliases and families so share a row."""
    found, seen = {}, {}
    for entry in entries:
        if entry.members and seen.setdefault(id(entry.value), entry) is entry:
            described = class_rows(entry)
        elif entry.members:
            described = [(entry.name, f"Another name for `{seen[id(entry.value)].name}`.")]
        else:
            described = [(entry.name + entry.signature, summary(entry))]
        for call, text in described:
            assert text, f"{call} needs a docstring"
            owner = entry.name if entry.members else None
            found.setdefault((owner, text), []).append(call)
    return [
        f"| {code(calls)} | {text.replace('|', '&#124;')} |" for (_, text), calls in found.items()
    ]


def with_tables(page):
    lines = []
    for module, (about, entries) in public_names().items():
        title = "Results" if module == "results" else f"`{module}`"
        lines += [
            "",
            f"## {title}",
            "",
            about,
            "",
            "| name | summary |",
            "|---|---|",
            *rows(entries),
        ]
    head, start, _ = page.partition("<!-- generated -->\n")
    return head + start + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
