"""`model.embed` around a stand-in encoder; BERT itself is compared with transformers elsewhere."""

from concurrent.futures import Future

import numpy as np
import pytest
import tokenizers
from reference_llama import random_ids

import anygpu as ag
from anygpu import llm, nn
from anygpu.llm._engine.encoding import Encoding
from anygpu.llm._files import open_checkpoint
from anygpu.llm._passages import _longest_first
from anygpu.llm._synthetic import write_model

TABLE = np.random.default_rng(0).standard_normal((512, 8), np.float32)


class Summing:
    vocabulary, trained_context, widest_row, width, scores = 512, 100, 8, 8, False

    def __init__(self):
        self.table = ag.asarray(TABLE, device="cpu")

    def embed(self, ids, lengths, splits):
        seen = ag.arange(ids.shape[1], dtype=ag.int32, device="cpu") < lengths[:, None]
        return (nn.embedding(ids, self.table) * seen[..., None]).sum(axis=1)


@pytest.fixture
def model(tmp_path):
    path, encoder = write_model(tmp_path / "a.gguf", types="Q8_0", tokenizer=True), Summing()
    (tokenizer := Future()).set_result(llm.load_tokenizer(path))
    encoding = Encoding(encoder, encoder.table.device, 100)
    return llm.Model(open_checkpoint(path, False), encoding, 100, tokenizer)


def test_texts_of_any_length_come_back_in_order_from_few_shapes(model):
    shapes, embed = set(), model._runner._embed
    model._runner._embed = lambda ids, *rest: shapes.add(ids.shape) or embed(ids, *rest)
    texts = [random_ids(length, length) for length in np.random.default_rng(1).integers(1, 101, 70)]
    expected = [TABLE[ids].sum(0) for ids in [*texts, list(b"hi")]]
    np.testing.assert_allclose(np.asarray(model.embed([*texts, "hi"])), expected, atol=1e-4)
    assert len(shapes) <= 6
    assert model.embed([]).shape == (0, 8)


def test_what_cannot_be_embedded_is_refused(model):
    with pytest.raises(llm.ModelError, match="text 1 has 101 tokens, but the context holds 100"):
        model.embed(["a", [1] * 101])
    with pytest.raises(llm.ModelError, match="text 2 is empty"):
        model.embed(["a", "b", ""])
    with pytest.raises(llm.ModelError, match="is an embedding model, and is not a reranker"):
        model.rerank("a", ["b"])
    with pytest.raises(TypeError, match="a list of texts"):
        model.embed("hello")
    with pytest.raises(llm.ModelError, match="is an embedding model"):
        model.generate("hello")


def test_truncate_cuts_only_what_is_too_long(model):
    expected = [TABLE[ids].sum(0) for ids in (list(b"a" * 100), [1] * 100, list(b"hi"))]
    found = model.embed(["a" * 150, [1] * 101, "hi"], truncate=True)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    for room, first, second in np.ndindex(8, 10, 10):
        library.enable_truncation(room + 2)
        ours = _longest_first([0] * first, [1] * second, room + 2)
        assert ours[0] + ours[1] == library.encode("a" * first, "b" * second).ids
