"""Write the table of operators in docs/pytorch.md from the mappings themselves."""

import re
from collections import defaultdict
from pathlib import Path

from anygpu.torch._aten import OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "pytorch.md"


def listed(names):
    return ", ".join(
        f"`{name}`" for name in sorted(names, key=lambda name: (name.lstrip("_"), name))
    )


def with_table(page):
    families, limits = defaultdict(set), defaultdict(set)
    for operator, mapping in OPERATORS.items():
        if mapping.eager_only:
            continue
        name = operator.overloadpacket.__name__
        families["elementwise" if mapping.elementwise else "other"].add(name)
        for limit in filter(None, (mapping.limit, mapping.reads_values)):
            limits[limit.words].add(name)
    rows = ["| kind | ATen operators |", "|---|---|"]
    rows += [f"| {family} | {listed(names)} |" for family, names in sorted(families.items())]
    rows += ["", "| these | are left to PyTorch |", "|---|---|"]
    rows += [f"| {listed(names)} | {words} |" for words, names in sorted(limits.items())]
    marks = r"(<!-- aten -->\n).*?(<!-- /aten -->)"
    return re.sub(marks, lambda found: found[1] + "\n".join([*rows, found[2]]), page, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
