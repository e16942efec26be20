"""These tests need PyTorch, so without it they are not collected, unless CI insists."""

import os
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") or os.environ.get("ANYGPU_TEST_STRICT") else ["*.py"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    # Past its limit PyTorch would quietly run the eager model, and any comparison would pass.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
