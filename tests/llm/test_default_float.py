"""The default float changes nothing in a model."""

import numpy as np
import pytest
from small_models import KINDS, write_kind

import anygpu as ag
from anygpu import llm


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_draws_are_the_same_bits(kind, tmp_path):
    path, prompt, found = write_kind(tmp_path, kind), [5, 9, 2, 40, 7], []
    for dtype in (ag.float64, ag.float32):
        with ag.set_default_float(dtype):
            model = llm.load(path, "cpu", context=128)
            pieces = model.generate(prompt, 4, temperature=1.0, seed=1)
            found.append(([piece.token for piece in pieces], np.asarray(model.logits(prompt))))
    assert found[0][0] == found[1][0]
    np.testing.assert_array_equal(found[0][1], found[1][1], strict=True)
