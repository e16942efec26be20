"""Real weights, and models that transformers builds."""

import json
import os

import numpy as np
import pytest
from converted_models import converted
from model_files import part_of, write_json
from reference_llama import Reference, log_softmax, nmse, tokens_of

import anygpu as ag
from anygpu import llm
from anygpu._runtime.backend import Kind
from anygpu.llm._engine.pictures import plain_ids
from anygpu.llm._files import locate

pytestmark = pytest.mark.oracle
large = pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_FULL"), reason="needs ANYGPU_TEST_FULL")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The history of the lighthouse begins",
    "def merge_sorted(left, right):\n",
    "Thirty animals, each with the sound that it makes:\n1. Cow: moo\n2.",
    "Il était une fois, dans un petit village près de la mer,",
    "Seven plus five is twelve. " * 12 + "Explained at length, that is because",
]
ENGLISH = """\
The ferry left the island twice a day in summer and once in winter, and in bad weather it did \
not leave at all. People who lived there learned to keep a month of flour in the cupboard and to \
read the sky before making plans. The school had nine pupils and one teacher, who also ran the \
library, recorded the rainfall and wrote letters for neighbours whose eyes had grown weak. When \
the government proposed a bridge, the village divided almost exactly in half. Those in favour \
spoke of doctors, cheaper fuel and children who might stay instead of moving to the city. Those \
against said that a place which anyone can reach in ten minutes is no longer an island, whatever \
the map claims.

An engineer came to measure the channel. She found that the tide ran faster than the old charts \
showed, and that the rock on the western side was cracked to a depth of thirty metres. Her \
report recommended a tunnel, which would cost three times as much and take six years to dig. The \
minister thanked her, placed the report in a drawer and lost the next election. For a decade \
nothing more was heard of the matter, although the argument continued every Friday evening in \
the only café.

What finally changed the island was a cable. It arrived on a ship one April morning, no thicker \
than a wrist, and within a year the empty cottages had been rented by translators, accountants \
and a man who designed furniture for aeroplanes. They complained about the wind, bought the \
wrong kind of boots and sent their children to the school, which had to hire a second teacher. \
The ferry still leaves twice a day in summer. Its captain, who voted for the bridge, now says \
that he never believed in it, and nobody is unkind enough to remind him. On clear nights the \
lights of the mainland look close enough to touch, and most of the newcomers have stopped \
noticing them, even in winter."""


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)  # its threads spin, which is ruinous on a busy machine
    return torch


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


def hardware():
    """Software drivers take seconds for each token of a real model."""
    return [device for device in ag.devices() if device.adapter.kind is not Kind.SOFTWARE]


def test_greedy_tokens_equal_those_of_transformers(torch, transformers):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    for device in hardware():
        ours = llm.load(SMOLLM2, device, precision="exact", progress=False)
        for prompt in PROMPTS:
            ids, tokens = tokenizer.encode(prompt), tokens_of(ours.generate(prompt, 64))
            # If each is their choice after those before it, their own greedy run gives the same.
            with torch.no_grad():
                logits = theirs(torch.tensor([ids + tokens[:-1]]), logits_to_keep=64).logits[0]
            assert tokens == logits.argmax(-1).tolist(), (device, prompt)


# llama.cpp's CPU backend has 0.0026 to 0.0029 and 0.0040 to 0.0049, on this and another text.
@pytest.mark.parametrize(("kind", "limit"), [("q8_0", 0.0029), ("q4_k_m", 0.0040)])
def test_the_fast_path_is_as_close_as_llama_cpp(kind, limit):
    path = converted(f"smollm2-{kind}")
    ids = llm.load_tokenizer(path).encode(ENGLISH)[:384]
    assert len(ids) == 384
    expected = log_softmax(Reference(path).logits(ids))
    for device in hardware():
        ours = log_softmax(np.asarray(llm.load(path, device).logits(ids), np.float64))
        divergence = (np.exp(expected) * (expected - ours)).sum(-1).mean()
        print(f"{kind} on {device}: mean KL divergence {divergence:.5f}")
        assert divergence <= limit, device


def test_real_gpt2(torch, transformers):
    name = "openai-community/gpt2"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(ENGLISH)[:128]
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
        reply = theirs.generate(torch.tensor([ids[:9]]), max_new_tokens=12, do_sample=False)
    for device in hardware():
        ours = llm.load(name, device, precision="exact", progress=False)
        assert ours.tokenizer.encode(ENGLISH)[:128] == ids
        assert nmse(ours.logits(ids), expected) < 1e-10
        assert tokens_of(ours.generate(ids[:9], 12, temperature=0)) == reply[0, 9:].tolist()


@large
def test_real_granite(torch, transformers):
    name, messages = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": PROMPTS[0]}]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        expected = theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    for device in hardware():
        ours = llm.load(name, device, 512, precision="exact", progress=False)
        assert ours.tokenizer.encode_chat(messages) == ids
        assert nmse(ours.logits(ids), expected) < 1e-10


@pytest.mark.parametrize("as_gguf", [False, True])
def test_real_minilm(torch, transformers, as_gguf):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*PROMPTS, ENGLISH[:900], "a 🦙"]
    source = converted("minilm-f32") if as_gguf else name
    theirs = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        states = [theirs(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]
    expected = torch.nn.functional.normalize(torch.stack([x.mean(0) for x in states])).numpy()
    for device in hardware():
        for precision, limit in (("exact", 1e-10), ("fast", 1e-5)):
            ours = llm.load(source, device, precision=precision, progress=False)
            assert nmse(ours.embed(texts), expected) < limit


@pytest.fixture(scope="module")
def sentence_transformers(torch):
    return pytest.importorskip("sentence_transformers")


@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", pytest.param("all-mpnet-base-v2", marks=large)]
)
def test_real_embedders_cut_where_sentence_transformers_does(sentence_transformers, name):
    name, texts = f"sentence-transformers/{name}", [PROMPTS[3], ENGLISH * 2]
    expected = sentence_transformers.SentenceTransformer(name, device="cpu").encode(
        texts, batch_size=1
    )
    for device in hardware():
        ours = llm.load(name, device, precision="exact", progress=False)
        assert nmse(ours.embed(texts, truncate=True), expected) < 1e-10
        with pytest.raises(llm.ContextError, match=r"text 1 has \d+ tokens, but .* holds 512"):
            ours.embed(texts)


def test_real_reranker(sentence_transformers):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How often did the ferry leave?"
    documents = [*ENGLISH.split("\n\n"), ENGLISH * 2, "a 🦙"]
    theirs = sentence_transformers.CrossEncoder(name, device="cpu")
    expected = theirs.predict([(query, document) for document in documents])
    for device in hardware():
        ours = llm.load(name, device, precision="exact", progress=False)
        scores = np.asarray(ours.rerank(query, documents, truncate=True))
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        assert ours.rerank(query, []).shape == (0,)
        with pytest.raises(llm.ContextError, match="document 3, with the query, has"):
            ours.rerank(query, documents)


@pytest.mark.parametrize("side", [512, pytest.param(2048, marks=large)])
def test_real_smolvlm_says_the_same_of_a_picture(torch, transformers, tmp_path, side):
    """With a side of 2,048, as published, there are 13 tiles; with 512, one."""
    from PIL import Image, ImageDraw

    for file in locate("HuggingFaceTB/SmolVLM-256M-Instruct", False)[0].iterdir():
        if file.name != "preprocessor_config.json":
            (tmp_path / file.name).symlink_to(file)
        else:
            write_json(
                tmp_path / file.name,
                json.loads(file.read_text()) | {"size": {"longest_edge": side}},
            )
    picture, question = Image.new("RGB", (400, 300), "white"), "What shape and colour is this?"
    ImageDraw.Draw(picture).ellipse((100, 50, 300, 250), "red")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)

    def asking(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]

    text = processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    expected = theirs.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
    for device in hardware():
        reply = llm.load(tmp_path, device, precision="exact").chat(asking(part_of(picture)), 16)
        assert "red" in "".join(piece.text for piece in reply).lower()
        assert plain_ids(reply._request.tokens) == expected
