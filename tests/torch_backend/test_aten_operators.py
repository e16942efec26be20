"""Each mapped operator gives what PyTorch does."""

import pytest
import torch
from aten_calls import ROWS
from compiling import compiled
from functorch.compile import aot_function, make_boxed_func

from anygpu.torch._aten import OPERATORS
from anygpu.torch._compile.decompositions import decompositions, keeping_ours_whole

pytestmark = pytest.mark.oracle


@pytest.mark.many_kernels
@pytest.mark.parametrize("name", ROWS)
def test_operators_match(name, device):
    function, inputs = ROWS[name]
    got = compiled(function, device, fullgraph=True, dynamic=False)(*inputs)
    for number, pair in enumerate(zip(got, function(*inputs), strict=True)):
        limits = {"rtol": 1e-5, "atol": 1e-5} if pair[1].dtype == torch.float32 else {}
        message = f"result {number}: {{}}".format
        torch.testing.assert_close(*pair, equal_nan=True, msg=message, **limits)


def test_every_mapped_operator_is_called():
    called = set()

    def note(module, inputs):
        called.update(node.target for node in module.graph.nodes)
        return make_boxed_func(module)

    for function, inputs in ROWS.values():
        with keeping_ours_whole():
            aot_function(function, note, decompositions=decompositions())(*inputs)
    # PyTorch takes a few apart before any backend sees them.
    mapped = {op for op, mapping in OPERATORS.items() if not mapping.eager_only}
    reachable = {op for op in mapped if torch._C.DispatchKey.Autograd not in op.py_kernels}
    assert ", ".join(sorted(map(str, reachable - called))) == ""
