"""Write the tables of docs/operators.md from the operator cases."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import anygpu as ag
from anygpu import fft, linalg, nn, quant, random, special
from anygpu._checks import all_cases

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HOMES = {"nn.": nn, "": ag, "linalg.": linalg, "quant.": quant, "array.": ag.Array}
HOMES |= {"packed.": quant.PackedArray, "fft.": fft, "special.": special}
HOMES |= {"random.": random, "rng.": random.Generator}


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def described(operator):
    """Its call and the first paragraph of its docstring."""
    for prefix, home in HOMES.items():
        if callable(function := getattr(home, operator, None)):
            names = [name for name in inspect.signature(function).parameters if name != "self"]
            call = f"`{prefix}{operator}({', '.join(names)})`"
            return call, inspect.getdoc(function).split("\n\n")[0]
    assert operator == "assignment", f"{operator} is no public name"
    return "`x[key] = values`", "Assignment to a view, or to the rows that an array names."


def operator_rows():
    by_operator = defaultdict(list)
    for case in all_cases():
        by_operator[case.operator].append(case)
    del by_operator["fusion"]
    rows = []
    for operator, cases in by_operator.items():
        limits = sorted({case.limit for case in cases})
        limit = " to ".join(
            dict.fromkeys(f"{n:.0e}" if n else "0" for n in (limits[0], limits[-1]))
        )
        rows.append(f"| {' | '.join(map(cell, described(operator)))} | {len(cases)} | {limit} |")
    return ["| operator | result | cases | NMSE allowed |", "|---|---|--:|---|", *sorted(rows)]


def fusion_rows():
    launches = defaultdict(int)
    for case in all_cases():
        if case.operator == "fusion" and case.launches:
            name = re.sub(
                r"(, (I?Q\d\w*|B?F\d+|\d+ tokens?|fast|exact|biases))+$", "", case.variant
            )
            launches[name] = max(launches[name], case.launches)
    rows = [f"| {cell(name)} | {count} |" for name, count in sorted(launches.items())]
    return ["| plain code | launches, at most |", "|---|--:|", *rows]


def with_tables(page):
    for name, rows in (("operators", operator_rows()), ("fusions", fusion_rows())):
        head, start, rest = page.partition(f"<!-- {name} -->\n")
        page = head + start + "\n".join(rows) + "\n" + rest[rest.index(f"<!-- /{name} -->") :]
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
