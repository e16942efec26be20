"""Several replies to a prompt, the prompt's own scores, filling in, and tokenizing."""

from unittest import mock

import numpy as np
import pytest
from serving import CHAT, HELLO, NO_END, in_a_thread

from anygpu import llm
from anygpu.llm import _synthetic

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
COMPLETIONS = "/v1/completions"


def test_several_replies_differ_and_repeat_with_a_seed(server):
    client = server.openai()
    options = {"model": "any", "n": 3, "seed": 1, "max_tokens": 6, "temperature": 5}
    options["extra_body"] = {"guided_regex": "[0-9]+", "min_tokens": 6}
    options["logit_bias"] = {str(ord("<")): -100}
    whole = client.chat.completions.create(messages=HELLO, **options)
    texts = [choice.message.content for choice in whole.choices]
    streamed = [""] * 3
    for chunk in client.chat.completions.create(messages=HELLO, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts and len(set(texts)) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (21, 18)
    both = client.completions.create(prompt=["a", "bc"], echo=True, **options)
    assert [choice.text[:-6] for choice in both.choices] == ["a"] * 3 + ["bc"] * 3
    assert both.usage.prompt_tokens == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_the_prompt(server, model, max_tokens):
    text = "The quick brown fox. " * 4
    body = {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    (choice,) = server.reply(COMPLETIONS, body | {"logit_bias": {258: 100}})["choices"]
    ids, scores = model.tokenizer.encode(text), choice["logprobs"]
    logits = np.asarray(model.logits(ids), np.float64)[:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert (choice["text"], len(scores["tokens"])) == (text, len(ids) + max_tokens)
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    own, likeliest = (scores[key][1 : len(ids)] for key in ("token_logprobs", "top_logprobs"))
    np.testing.assert_allclose(own, expected[np.arange(len(ids) - 1), ids[1:]], atol=0.02)
    np.testing.assert_allclose([max(top.values()) for top in likeliest], expected.max(1), atol=0.02)
    starts = zip(scores["tokens"][: len(ids)], scores["text_offset"], strict=False)
    assert all(text.startswith(token, offset) for token, offset in starts)


def test_a_suffix_is_put_in_the_models_own_tokens(tmp_path):
    markers = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    with mock.patch.object(_synthetic, "_CONTROL_TOKENS", (*_synthetic._CONTROL_TOKENS, *markers)):
        path = _synthetic.write_model(tmp_path / "coder.gguf", types="Q8_0", tokenizer=True)
    model = llm.load(path, "cpu", context=64, sequences=1)
    with in_a_thread(model) as server, mock.patch.object(model, "generate", wraps=model.generate):
        server.reply(COMPLETIONS, {"prompt": "a", "suffix": "b", "logit_bias": NO_END})
        assert model.generate.call_args.args == ([259, 97, 260, 98, 261],)


def test_tokenizing(server):
    text, ids = "é<|im_end|>", [0xC3, 0xA9, 258]
    for name in ("content", "prompt"):
        expected = {"tokens": ids, "count": 3, "max_model_len": 1024}
        assert server.reply("/tokenize", {name: text}) == expected
        assert server.reply("/detokenize", {"tokens": ids})[name] == text
    pieces = server.reply("/tokenize", {"content": text, "with_pieces": True})["tokens"]
    assert [each["piece"] for each in pieces] == [[0xC3], [0xA9], "<|im_end|>"]
    assert server.reply("/tokenize", {"content": text, "parse_special": False})["count"] == 12
    usage = server.reply(CHAT, {"messages": HELLO, "max_tokens": 1})["usage"]
    assert server.reply("/tokenize", {"messages": HELLO})["count"] == usage["prompt_tokens"]
    assert "limit" in server.refusal("/tokenize", {"content": "1" * 300_000})
    assert "outside the vocabulary" in server.refusal("/detokenize", {"tokens": [512]})
