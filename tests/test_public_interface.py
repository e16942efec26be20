"""What a release offers stays, and nothing becomes public by accident."""

import runpy
from pathlib import Path

import pytest

interface = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "public_interface.py"))


@pytest.mark.parametrize("section", interface["SECTIONS"])
def test_the_interface_is_the_pinned_one(section):
    if section == "server":
        pytest.importorskip("fastapi")
    found, pinned = list(interface["SECTIONS"][section]()), interface["pinned"]()[section]
    assert [line for line in pinned if line not in found] == [], "programs rely on these"
    assert found == pinned, "if these are meant to stay, run scripts/public_interface.py"
