"""Real models that llama.cpp converted, as `.ci/run` has it do."""

import os
from pathlib import Path

import pytest


def converted(name):
    path = Path(os.environ.get("ANYGPU_TEST_MODELS", "absent"), f"{name}.gguf")
    if not path.exists():
        pytest.skip(f"ANYGPU_TEST_MODELS does not name a folder with {path.name}")
    return path
