"""Real tokenizers and templates."""

import random

import ml_dtypes
import numpy as np
import pytest
from converted_models import converted

from anygpu.llm._files import open_checkpoint
from anygpu.llm._text import load_tokenizer

pytestmark = pytest.mark.oracle
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = [
    *("Hello", " world", "I'm", "'LL", "3333333", " 12", ".5", "½", "é", "e\u0301", "🦙", "日本語"),
    *(" ", "   ", "\n", "\r\n", "\t", "\u00a0", "<|im_end|>", "<|endoftext|>", "[SEP]", "<", "_"),
]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def assert_same_ids(ours, theirs):
    generator = random.Random(0)
    for _ in range(400):
        text = "".join(generator.choices(PARTS, k=generator.randrange(10)))
        for special in (False, True):
            expected = theirs.encode(
                text, add_special_tokens=special, split_special_tokens=not special
            )
            assert ours.encode(text, special, special) == expected, text
            assert ours.decode(expected) == theirs.backend_tokenizer.decode(expected, False)


@pytest.mark.parametrize("kind", ["safetensors", "f32", "q8_0", "q4_k_m"])
def test_smollm2(transformers, kind):
    ours = load_tokenizer(SMOLLM2 if kind == "safetensors" else converted(f"smollm2-{kind}"))
    # AutoTokenizer in transformers 5 drops the digit splitting that tokenizer.json asks for.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    assert_same_ids(ours, theirs)
    ends = theirs.eos_token, "<|endoftext|>", "<reponame>"
    assert ours.end_ids == set(theirs.convert_tokens_to_ids(ends))
    turns = [("system", "Be brief."), ("user", " Is a[0] < 12?\n"), ("assistant", "Sí 🦙")]
    messages = [{"role": role, "content": content} for role, content in turns]
    for chat in (messages, messages[1:2]):
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(chat) == expected
        assert ours.render_chat(chat) == theirs.decode(expected)


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-cased",  # only its tokenizer.json names the unknown token
    ],
)
def test_other_tokenizers(transformers, name):
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert_same_ids(ours, theirs)
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)


def test_both_formats_hold_the_same_tensors():
    gguf = open_checkpoint(converted("smollm2-f32"))
    folder = open_checkpoint(SMOLLM2)
    for name, tensor in folder.tensors.items():
        if "attn_q" in name or "attn_k" in name:
            tensor = tensor.interleave_heads(64)
        widened = tensor.read_rows().view(ml_dtypes.bfloat16).astype(np.float32)
        assert np.array_equal(widened, gguf.take(name, tensor.shape).read_rows().view(np.float32))
    gguf.check_all_used()
