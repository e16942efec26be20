"""`model.embed` around a stand-in encoder; BERT itself is compared with transformers elsewhere."""

from concurrent.futures import Future

import numpy as np
import pytest
from reference_llama import random_ids

import anygpu as ag
from anygpu import llm, nn
from anygpu.llm._engine.encoding import Encoding
from anygpu.llm._files import open_checkpoint
from anygpu.llm._synthetic import write_model

TABLE = np.random.default_rng(0).standard_normal((512, 8), np.float32)


class Summing:
    vocabulary, trained_context, widest_row, width = 512, 100, 8, 8

    def __init__(self):
        self.table, self.shapes = ag.asarray(TABLE, device="cpu"), []

    def embed(self, ids, lengths):
        self.shapes.append(ids.shape)
        seen = ag.arange(ids.shape[1], dtype=ag.int32, device="cpu") < lengths[:, None]
        return (nn.embedding(ids, self.table) * seen[..., None]).sum(axis=1)


@pytest.fixture
def model(tmp_path):
    path, encoder = write_model(tmp_path / "a.gguf", types="Q8_0", tokenizer=True), Summing()
    (tokenizer := Future()).set_result(llm.load_tokenizer(path))
    encoding = Encoding(encoder, encoder.table.device, 100)
    return llm.Model(open_checkpoint(path, False), encoding, 100, tokenizer)


def test_texts_of_any_length_come_back_in_order_from_few_shapes(model):
    texts = [random_ids(length, length) for length in np.random.default_rng(1).integers(1, 101, 70)]
    expected = [TABLE[ids].sum(0) for ids in [*texts, list(b"hi")]]
    np.testing.assert_allclose(np.asarray(model.embed([*texts, "hi"])), expected, atol=1e-4)
    assert len(model._runner.network.shapes) <= 6
    assert model.embed([]).shape == (0, 8)


def test_what_cannot_be_embedded_is_refused(model):
    with pytest.raises(llm.ModelError, match="101 tokens, but the context holds 100"):
        model.embed(["a", [1] * 101])
    with pytest.raises(TypeError, match="a list of texts"):
        model.embed("hello")
    with pytest.raises(llm.ModelError, match="is an embedding model"):
        model.generate("hello")
