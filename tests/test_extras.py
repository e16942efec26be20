"""Whatever needs an extra that is absent names the command that installs it."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

SCRIPT = """
import contextlib, importlib, io, json, sys

absent = "pyopencl fastapi uvicorn prometheus_client llguidance ray torch"
sys.modules.update(dict.fromkeys(absent.split()))
sys.executable = "/a folder/python"
from anygpu.cli import run_command

said = {}
for use in sys.argv[1:]:
    if use.startswith("anygpu.") or use == "a schema":
        try:
            if use == "a schema":
                importlib.import_module("anygpu.llm._chat.matchers").Matchers(None, (), None)
            importlib.import_module(use)
        except (ImportError, ValueError) as error:
            said[use] = f"{error}\\n"
    else:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            assert run_command(use.split()) == 1
        said[use] = stderr.getvalue()
print(json.dumps(said))
"""
USES = {
    "demo --device opencl": "opencl",
    "serve model.gguf": "serve",
    "a schema": "serve",
    "anygpu.serve.ray": "ray",
    "anygpu.torch": "torch",
}


@pytest.fixture(scope="module")
def said():
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, *USES]))


@pytest.mark.parametrize(("use", "extra"), USES.items())
def test_a_missing_extra_is_one_line_with_its_command(said, use, extra):
    (line,) = said[use].splitlines()
    assert line.endswith(f': "/a folder/python" -m pip install "anygpu[{extra}]"')
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert extra in project["project"]["optional-dependencies"]
