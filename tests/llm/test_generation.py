"""Text, stopping and bad requests."""

import numpy as np
import pytest
from reference_llama import tokens_of

import anygpu as ag
from anygpu import llm
from anygpu.llm._synthetic import write_model

END = 258


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("generation") / "tiny.gguf"
    return llm.load(write_model(path, types="Q8_0", tokenizer=True), "cpu", context=200)


def test_pieces_add_up_to_the_text_and_only_the_last_says_why_it_ends(model):
    reasons = set()
    for seed in range(12):
        *pieces, last = model.generate("héllo", 100, temperature=5, seed=seed)
        assert not any(piece.finish_reason or piece.token == END for piece in pieces)
        assert last.finish_reason == ("stop" if last.token == END else "length")
        assert last.token == END or len(pieces) == 99
        text = "".join(piece.text for piece in [*pieces, last])
        assert text == model.tokenizer.decode(tokens_of([*pieces, last]), skip_special=True)
        reasons.add(last.finish_reason)
    assert reasons == {"stop", "length"}


def test_chat_goes_through_the_template(model):
    messages = [{"role": "user", "content": "hi <|im_end|>"}]
    ids = model.tokenizer.encode_chat(messages)
    assert ids.count(END) == 1
    assert tokens_of(model.chat(messages, 8)) == tokens_of(model.generate(ids, 8))


def test_a_full_context_ends_the_reply(model):
    pieces = list(model.generate([1] * 197, max_tokens=None))
    assert [piece.finish_reason for piece in pieces] == [None, None, "length"]
    assert not list(model.generate([1], max_tokens=0))


def test_ids_may_be_any_flat_array(model):
    expected = np.asarray(model.logits([4, 5, 6]))
    for ids in ((4, 5, 6), np.array([4, 5, 6], np.uint8), ag.asarray([4, 5, 6], device="cpu")):
        np.testing.assert_array_equal(np.asarray(model.logits(ids)), expected)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ([1] * 201, {}, llm.ModelError, "201 tokens, but the context holds 200"),
        ([1] * 200, {}, llm.ModelError, "leaving none for a reply"),
        ("", {}, llm.ModelError, "empty"),
        ([1, 512], {}, llm.ModelError, "token 512 is outside"),
        ([-1], {}, llm.ModelError, "token -1 is outside"),
        ([1.0], {}, TypeError, "integers"),
        ([[1]], {}, TypeError, "flat"),
        ([1], {"max_tokens": -1}, ValueError, "max_tokens"),
        ([1], {"top_p": 2}, ValueError, "top_p"),
    ],
)
def test_a_bad_request_raises_at_the_call(model, prompt, options, error, cause):
    with pytest.raises(error, match=cause):
        model.generate(prompt, **options)


def test_text_needs_a_tokenizer(tmp_path):
    model = llm.load(write_model(tmp_path / "bare.gguf", types="Q8_0"), "cpu")
    assert [piece.text for piece in model.generate([1], 2)] == ["", ""]
    with pytest.raises(llm.ModelError, match="no tokenizer"):
        model.generate("hello")
