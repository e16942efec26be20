"""End tokens, unnamed pre-tokenizers and added tokens, against llama.cpp and transformers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from model_files import BYTE_TOKENS, write_gguf, write_json, write_tokenizer_files, write_vocabulary

from anygpu import llm
from anygpu.llm._files import open_checkpoint
from anygpu.llm._text import merging, tokenizer_of
from anygpu.llm._text.pre_tokenizers import PRE_TOKENIZERS, find_pre_tokenizer


@pytest.fixture
def vocabularies():
    folder = Path(os.environ.get("ANYGPU_TEST_VOCABULARIES", "absent"))
    if not folder.is_dir():
        pytest.skip("ANYGPU_TEST_VOCABULARIES does not name a folder of llama.cpp's vocabularies")
    return folder


def with_tokens(path, *texts, kind=3):
    tokens = [*BYTE_TOKENS[:256], "<bos>", *texts]
    settings = {"tokens": tokens, "token_type": [1] * 256 + [3] + [kind] * len(texts)}
    settings |= {"merges": ["a b"], "eos_token_id": 256}
    settings["tokens"], settings["token_type"] = [*tokens, "ab"], [*settings["token_type"], 1]
    return llm.load_tokenizer(write_vocabulary(path / "v.gguf", **settings))


def ends(tokenizer):
    return {tokenizer.decode([token]) for token in tokenizer.end_ids} - {"<bos>"}


@pytest.mark.parametrize("kind", [1, 3, 4])
def test_end_tokens_need_no_declaration_and_no_template(tmp_path, kind):
    tokenizer = with_tokens(tmp_path, "<|endoftext|>", "<|eom_id|>", "<|im_start|>", kind=kind)
    assert ends(tokenizer) == {"<|endoftext|>", "<|eom_id|>"}
    assert not tokenizer.end_ids & set(tokenizer.encode("<|eom_id|>"))


def test_where_such_a_token_means_something_else(tmp_path):
    assert ends(with_tokens(tmp_path, "<|end|>", "<|return|>")) == {"<|return|>"}
    assert ends(with_tokens(tmp_path, "</s>", "<eos>", kind=4)) == {"<eos>"}


@pytest.mark.oracle
def test_each_end_token_in_the_source_of_llama_cpp(vocabularies, tmp_path):
    source = (vocabularies.parent / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    starts = "find EOT token|find FIM_PAD token|find FIM_REP token|find FIM_SEP token|cause end-of"
    blocks = re.findall(rf"(?:{starts}).*?if \(false(.*?)\n *\) {{", source, re.S)
    texts = set(re.findall(r'^ *\|\| t\.first == "(.*?)"', "".join(blocks), re.M))
    assert len(blocks) == 5 and len(texts) > 30
    assert [text for text in texts if ends(with_tokens(tmp_path, text)) != {text}] == []


@pytest.mark.oracle
def test_the_end_tokens_of_each_vocabulary_include_those_of_llama_cpp(vocabularies):
    tool = Path(os.environ.get("ANYGPU_TEST_MODELS", "absent")).parent / "llama/bin/llama-tokenize"
    if not tool.exists():
        pytest.skip("ANYGPU_TEST_MODELS does not name a folder beside that of llama.cpp")
    missing, refused = {}, set()
    for path in vocabularies.glob("ggml-vocab-*.gguf"):
        name = path.stem.removeprefix("ggml-vocab-")
        try:
            ours = llm.load_tokenizer(path).end_ids
        except llm.ModelError:
            refused.add(name)
            continue
        log = subprocess.run([tool, "-m", path, "-p", "a"], capture_output=True, check=True).stderr
        theirs = set(map(int, re.findall(rb"EOG token += (\d+)", log)))
        assert theirs, name
        missing[name] = theirs - ours
    assert {name: ids for name, ids in missing.items() if ids} == {}
    assert refused == {"aquila"}


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "mpt", "llama-bpe", "command-r", "falcon", "deepseek-coder", "starcoder"),
        *("qwen2", "deepseek-llm", "refact"),
    ],
)
def test_published_merges_prove_their_pre_tokenizer(vocabularies, name):
    settings = open_checkpoint(vocabularies / f"ggml-vocab-{name}.gguf").settings
    merges = settings.texts("tokenizer.ggml.merges")
    stated = PRE_TOKENIZERS[settings.text("tokenizer.ggml.pre")]
    assert find_pre_tokenizer("", merges, name) is stated
    with pytest.raises(llm.ModelError, match="names no pre-tokenizer"):
        find_pre_tokenizer("", merges[:-1], name)


@pytest.mark.oracle
def test_a_unigram_vocabulary_in_gguf_is_that_of_xlm_roberta(vocabularies):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    ours = llm.load_tokenizer(vocabularies / "ggml-vocab-nomic-bert-moe.gguf")
    samples = (vocabularies / "ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    for text in [*samples.split("\n__ggml_vocab_test__\n"), "\uff21\ufb01 ½ e\u0301 \U000e0001"]:
        assert ours.encode(text, add_special=True) == theirs.encode(text), text
    assert [token for part in ours._frame for token in part] == theirs([""], [""]).input_ids[0]
    assert ours.eos_id not in ours.encode("a </s> b")


def test_a_gemma_3_from_ollama_can_chat(tmp_path):
    values = open_checkpoint(write_vocabulary(tmp_path / "v")).settings.values
    values = {key: value for key, value in values.items() if key.startswith("tokenizer")}
    values["gemma3.mm.tokens_per_image"] = 256
    tokenizer = tokenizer_of(
        open_checkpoint(write_gguf(tmp_path / "g", values, None, None, "gemma3"))
    )
    roles = ["system", "user", "assistant", "user"]
    assert tokenizer.render_chat([{"role": role, "content": role[0]} for role in roles]) == (
        "<s><start_of_turn>user\ns\n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
        "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )


def described(text, **flags):
    usual = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), False)
    return {"content": text, **usual, **flags}


FIRST = len(BYTE_TOKENS)
OTHER_FILES = {
    "listed": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                str(FIRST + 1): described("<tool>", special=True),
                str(FIRST): described("<think>"),
                "259": described("<|user|>", special=True, rstrip=True),
            }
        }
    },
    "named": {
        "tokenizer_config.json": {"additional_special_tokens": ["<tool>"], "pad_token": "<think>"}
    },
    "older": {
        "added_tokens.json": {"<tool>": FIRST + 1, "<think>": FIRST},
        "tokenizer_config.json": {"eos_token": "<tool>"},
    },
}


@pytest.mark.oracle
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("case", OTHER_FILES)
def test_tokens_that_only_other_files_list(tmp_path, monkeypatch, case, large):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(merging, "SMALL_VOCABULARY", 0 if large else 10**6)
    write_tokenizer_files(tmp_path)
    for name, content in OTHER_FILES[case].items():
        write_json(tmp_path / name, content)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours, text = llm.load_tokenizer(tmp_path), "a<think>33 <tool> é<|user|>  b"
    ids = ours.encode(text, parse_special=True)
    assert ids == theirs.encode(text) and {FIRST, FIRST + 1} < set(ids)
    assert len(ours) == len(theirs) and ours.decode(ids) == theirs.decode(ids)
    assert theirs.convert_tokens_to_ids("<tool>") not in ours.encode(text)
