"""Short texts get a model of only their own merges, which must change no id."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from model_files import write_vocabulary
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from anygpu import llm
from anygpu.llm._text import merging

PARTS = [*"aaabbc  é日\n", "e\u0301", "<s>", "<t>", "cab"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.fixture(autouse=True)
def all_count_as_large(monkeypatch):
    monkeypatch.setattr(merging, "SMALL_VOCABULARY", 0)


@pytest.fixture
def never_indexed(monkeypatch):
    monkeypatch.setattr(merging, "FEW_TEXTS", 10**9)


def grown(symbols, common, seed):
    """Tokens and merges, where several merges make one token and some tokens have none."""
    generator, pieces, merges = random.Random(seed), list(common), []
    for _ in range(150):
        pair = generator.choice(pieces[:20]), generator.choice(pieces)
        merges.append(pair[:: generator.choice([1, -1])])
        pieces.append("".join(merges[-1]))
    merges = generator.sample(sorted(set(merges)), len(set(merges)) - 10)
    return list(dict.fromkeys([*symbols, *pieces, "<s>"])), merges


def library_tokenizer(kind, seed):
    if kind == "bytes":
        tokens, merges = grown(sorted(pre_tokenizers.ByteLevel.alphabet()), "abcĠÃ©", seed)
        options = {"ignore_merges": bool(seed % 2)}
    else:
        tokens, merges = grown(["<unk>", *BYTES[: 256 if seed % 2 else 0]], "abc▁é", seed)
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    ids = {token: number for number, token in enumerate(tokens)}
    result = tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    if kind == "bytes":
        result.normalizer, result.decoder = normalizers.NFC(), decoders.ByteLevel()
        result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        result.normalizer, result.decoder = normalizers.Sequence(steps), decoders.Metaspace()
    result.add_special_tokens(["<s>"])
    result.add_tokens([AddedToken("<t>", rstrip=True, normalized=True), AddedToken("c\n")])
    return result


def texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PARTS, k=generator.randrange(30))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_folder_matches_the_library(kind, seed, tmp_path, never_indexed):
    reference = library_tokenizer(kind, seed)
    description = json.loads(reference.to_str())
    if seed > 1:  # as older versions wrote them
        description["model"]["merges"] = [*map(" ".join, description["model"]["merges"])]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    ours, expected = llm.load_tokenizer(tmp_path), [reference.encode(t).ids for t in texts(40)]
    assert len(ours) == reference.get_vocab_size()
    assert [ours.encode(text, parse_special=True) for text in texts(40)] == expected
    assert ours._vocabulary.merger._whole is None
    ours._warm_up()
    assert [ours.encode(text, parse_special=True) for text in texts(40)] == expected


@pytest.mark.parametrize("model", ["gpt2", "gemma4", "llama"])
def test_gguf_gives_the_same_ids_before_and_after_indexing(model, tmp_path, never_indexed):
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet()) if model == "gpt2" else BYTES
    tokens, merges = grown(["<t>", *symbols], "abcĠÃ©" if model == "gpt2" else "abc▁é", 0)
    path = write_vocabulary(
        tmp_path / "v.gguf",
        model=model,
        pre="llama-bpe",
        tokens=tokens,
        token_type=[{"<s>": 3, "<t>": 4}.get(token, 1) for token in tokens],
        merges=[*map(" ".join, merges)],
        scores=[float(number * 7 % 31) for number in range(len(tokens))],
        bos_token_id=len(tokens) - 1,
        eos_token_id=len(tokens) - 1,
    )
    tokenizer = llm.load_tokenizer(path)
    before = [*map(tokenizer.encode, texts(60))]
    assert max(len(tokens[number]) for ids in before for number in ids if number > 256) > 2
    tokenizer._warm_up()
    assert [*map(tokenizer.encode, texts(60))] == before


def test_many_texts_or_a_long_one_index_it_all(tmp_path):
    reference = library_tokenizer("bytes", 0)
    reference.encode_special_tokens = True
    reference.save(str(tmp_path / "tokenizer.json"))
    for batch in (texts(30), ["ab " * merging.SHORT_TEXT]):
        ours = llm.load_tokenizer(tmp_path)
        with ThreadPoolExecutor(4) as threads:
            assert [*threads.map(ours.encode, batch)] == [reference.encode(t).ids for t in batch]
        assert ours._vocabulary.merger._whole is not None


@pytest.mark.parametrize("key", ["vocab", "merges", "unk_token", "fuse_unk", "added_tokens"])
@pytest.mark.parametrize("wrong", [7, [["x"]], [["x", 1]], ["zz zz"], {"a": -1}, [{"id": 1}]])
def test_damage_gives_one_line(key, wrong, tmp_path):
    description = json.loads(library_tokenizer("bytes", 0).to_str())
    (description if key in description else description["model"])[key] = wrong
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(llm.ModelError, match=r"tokenizer\.json has a damaged tokenizer"):
        llm.load_tokenizer(tmp_path)._warm_up()


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe"])
def test_a_published_one_is_ready_within_a_second(name):
    path = Path(os.environ.get("ANYGPU_TEST_VOCABULARIES", "absent"), f"ggml-vocab-{name}.gguf")
    if not path.exists():
        pytest.skip("ANYGPU_TEST_VOCABULARIES does not name a folder of llama.cpp's vocabularies")

    def seconds():
        start = time.thread_time()
        assert len(llm.load_tokenizer(path).encode("Why is the sky blue?")) == 6
        return time.thread_time() - start

    assert any(seconds() < 1 for _ in range(3))
