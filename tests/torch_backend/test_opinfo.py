"""PyTorch's own samples through `torch.compile`: a seeded few, or all with ANYGPU_TEST_FULL."""

import os
import random

import pytest
import torch
from compiling import compiled
from opinfo import (
    INFOS,
    bad_calls,
    calls,
    difference,
    function_of,
    is_elementwise,
    outcome,
    reference,
)

from anygpu.torch._aten import OPERATORS

pytestmark = [pytest.mark.oracle, pytest.mark.many_kernels]

FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))
MAPPED = {
    operator.overloadpacket.__name__
    for operator, mapping in OPERATORS.items()
    if not mapping.eager_only
}
# Those whose name in Python is not that of an operator of ours.
OTHER_NAMES = """
    __getitem__ batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    cross_entropy grid_sample group_norm interpolate layer_norm log_softmax max_pool1d max_pool2d
    max_pool3d nll_loss one_hot softmax split vector_norm
"""
NAMES = [
    name
    for name, info in INFOS.items()
    if info.name.split(".")[-1] in MAPPED | {*OTHER_NAMES.split()}
    and not name.startswith(("masked.", "sparse.", "special.", "linalg.", "bmm."))
    and {torch.float32, torch.int64} & info.supported_dtypes("cpu")
] + ["linalg.vector_norm", "special.ndtri", "special.log_ndtr"]
CHOSEN = NAMES if FULL else random.Random(0).sample(NAMES, 10)
COUNT = int(os.environ.get("ANYGPU_TEST_SAMPLES", 12 if FULL else 2))


def all_calls(info):
    plain = calls(info, torch.float32, COUNT) + calls(info, torch.float32, COUNT, 1, extreme=True)
    others = [torch.int16, torch.uint8, torch.int64, torch.float16, torch.float64, torch.bool]
    for dtype in others if FULL else [random.Random(info.full_name).choice(others)]:
        plain += calls(info, dtype, max(1, COUNT // 4), extreme=False)
        plain += calls(info, dtype, 1, extreme=True) if is_elementwise(info) else []
    return [call for call in plain if not call.keywords.get("dropout_p")]


@pytest.mark.filterwarnings("ignore:anygpu lacks")
@pytest.mark.parametrize("name", CHOSEN)
def test_samples_agree(name, device):
    info, function = INFOS[name], function_of(INFOS[name])
    known = [(call, reference(info, call)) for call in all_calls(info)]
    good = [(call, wanted) for call, wanted in known if not isinstance(wanted, Exception)]
    assert good

    def every(given):
        return [function(*arguments, **keywords) for arguments, keywords in given]

    ours = compiled(every, device, fullgraph=True, dynamic=False, strict=False)
    results = ours([tuple(call) for call, _ in good])
    faults = [
        f"{call}: {fault}"
        for got, (call, wanted) in zip(results, good, strict=True)
        if (fault := difference(info, got, wanted))
    ]
    refused = [call for call, wanted in known if isinstance(wanted, Exception)]
    for call in (refused + bad_calls(info))[: COUNT * 2]:
        torch.compiler.reset()
        ours = compiled(lambda *a, **k: function(*a, **k), device, dynamic=False, strict=False)
        fault = difference(info, outcome(ours, call), outcome(function, call))
        faults += [f"{call}: {fault}"] if fault else []
    assert not faults, "\n".join(faults)
