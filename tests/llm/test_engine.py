"""The batched, paged step, against NumPy in float64."""

import functools
import threading
from dataclasses import replace

import numpy as np
import pytest
from fake_gpu import fake_gpu
from interrupting import HANG_SECONDS
from reference_llama import Reference, nmse, random_ids, tokens_of

from anygpu import Device, llm
from anygpu._runtime.discovery import get_device
from anygpu.lang._target import Target
from anygpu.llm._engine.kv_budget import SIZES
from anygpu.llm._engine.step import Feed
from anygpu.llm._synthetic import SHAPES, write_model

pytestmark = pytest.mark.usefixtures("few_step_sizes")
# Rounding to int8 leaves an NMSE of about 3e-5 in each of a token's fifteen products.
LIMITS = {"exact": 1e-10, "fast": 1e-3}
each_precision = pytest.mark.parametrize("precision", LIMITS)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Each matrix of a layer has a type of its own. The two layers share their kernels."""
    first, *of_layer, last = SHAPES["tiny"].types
    types = [first, *of_layer, *of_layer, last]
    return write_model(tmp_path_factory.mktemp("engine") / "mixed.gguf", types=types)


@pytest.fixture(scope="module")
def reference(mixed):
    return Reference(mixed)


@pytest.fixture(scope="module")
def loaded(mixed):
    return functools.cache(lambda device, precision: llm.load(mixed, device, precision=precision))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """One type, so that little is compiled."""
    return write_model(tmp_path_factory.mktemp("engine") / "plain.gguf", types="Q8_0")


def engine_of(model):
    return model._requests.engine


def count_fed(model, monkeypatch):
    """A list that gets the number of tokens of each step from now on."""
    engine, fed = engine_of(model), []
    original = engine.sample
    monkeypatch.setattr(
        engine, "sample", lambda f, *rest: fed.append(len(f[0].tokens)) or original(f, *rest)
    )
    return fed


@each_precision
def test_prefill(device, precision, loaded, reference):
    ids = random_ids(101)
    logits = loaded(device, precision).logits(ids)
    assert (logits.shape, logits.device) == ((101, 512), device)
    assert nmse(logits, reference.logits(ids)) < LIMITS[precision]


@each_precision
def test_token_by_token_across_a_page(device, precision, loaded, reference):
    engine, ids = engine_of(loaded(device, precision)), random_ids(67)
    sequence = engine.pages.open([])
    rows = [np.asarray(engine.logits([Feed(sequence, [token])]))[0] for token in ids]
    for row, expected in zip(rows, reference.logits(ids), strict=True):
        assert nmse(row, expected) < 2 * LIMITS[precision]


@each_precision
def test_sequences_share_steps(device, precision, loaded, reference):
    engine = engine_of(loaded(device, precision))
    texts = [random_ids(200, seed) for seed in range(3)]
    expected = [reference.logits(text) for text in texts]
    sequences = [engine.pages.open([]) for _ in texts]
    for counts in ((70, 1, 30), (1, 66, 40), (60, 3, 2)):
        spans = [
            slice(len(s.tokens), len(s.tokens) + n) for s, n in zip(sequences, counts, strict=True)
        ]
        feeds = [Feed(s, text[span]) for s, text, span in zip(sequences, texts, spans, strict=True)]
        wanted = np.concatenate([rows[span] for rows, span in zip(expected, spans, strict=True)])
        assert nmse(engine.logits(feeds), wanted) < LIMITS[precision]


@pytest.mark.smoke
def test_greedy_tokens(device, plain):
    tokens = tokens_of(llm.load(plain, device, precision="exact").generate([7], 12))
    assert len(tokens) == 12
    Reference(plain).assert_greedy([7], tokens)


def test_a_long_prompt_goes_in_chunks(loaded, reference, monkeypatch):
    model, ids = loaded("cpu", "exact"), random_ids(1100, seed=9)
    assert nmse(model.logits(ids), reference.logits(ids)) < LIMITS["exact"]
    fed = count_fed(model, monkeypatch)
    reference.assert_greedy(ids, tokens_of(model.generate(ids, 3)))
    assert fed == [512, 512, 64, 12, 1, 1]


def test_a_token_takes_one_submit_and_six_barriers_a_layer(device, tmp_path):
    barriers = []
    for layers in (1, 3):
        path = write_model(tmp_path / f"{layers}.gguf", types="Q4_K_M", layers=layers)
        model = llm.load(path, device, draft=None)  # an accepted draft would save a submit
        assert len(list(model.generate([1], 2))) == 2
        step = engine_of(model).step(engine_of(model).bucket(1, 1))
        (recording,) = step.run._last_plan.recordings
        assert len(recording.parts) == 1
        barriers.append(recording.barrier_count)
    # A CPU rounds activations in a stage of their own, since its barriers cost next to nothing.
    most = 10 if device.capabilities.simd_registers else 6
    assert 0 < barriers[1] - barriers[0] <= 2 * most

    with device._locked as driver:
        before = getattr(driver, "submissions", None)
    assert len(list(model.generate([2], 20, temperature=1, top_k=5))) == 20
    assert before is None or driver.submissions - before == 20


def test_a_cached_prefix_is_not_computed_again(plain, monkeypatch):
    model, reference = llm.load(plain, "cpu", precision="exact"), Reference(plain)
    first = random_ids(128)
    reply = tokens_of(model.generate(first, 5))
    list(model.generate([first[0], 1, 2], 2))  # too unlike it to take its place
    fed = count_fed(model, monkeypatch)
    for prompt, computed in (([*first, *reply, 8, 9], 3), ([*first[:100], 3, 4], 2)):
        fed.clear()
        reference.assert_greedy(prompt, tokens_of(model.generate(prompt, 4)))
        assert fed == [computed, 1, 1, 1]


def test_a_repeated_request_takes_the_same_steps(plain, monkeypatch):
    model, prompt = llm.load(plain, "cpu"), random_ids(76)
    fed = count_fed(model, monkeypatch)
    replies = [tokens_of(model.generate(prompt, 30, 1.0, seed=seed)) for seed in (1, 1, 2, None)]
    assert [count for count in fed if count > 1] == [64, 12, 12, 12, 12]
    assert replies[0] == replies[1]
    assert len({*map(tuple, replies)}) == 3


def test_replies_that_overfill_the_cache_may_alternate(device, plain):
    model = llm.load(plain, device, context=128, precision="exact")
    prompts = [random_ids(12, seed) for seed in range(3)]
    steps = list(zip(*(model.generate(prompt, 4) for prompt in prompts), strict=True))
    for prompt, pieces in zip(prompts, zip(*steps, strict=True), strict=True):
        Reference(plain).assert_greedy(prompt, tokens_of(pieces))


def test_random_requests_match_the_reference(plain):
    model, reference = llm.load(plain, "cpu", context=256, precision="exact"), Reference(plain)
    random, earlier = np.random.default_rng(5), [random_ids(150)]
    for number in range(25):
        stem = earlier[random.integers(len(earlier))][: random.integers(1, 200)]
        prompt = stem + random_ids(random.choice([0, 1, 40]), number)
        reply = model.generate(prompt, 6)
        tokens = [next(reply).token for _ in range(random.integers(1, 7))]  # some are abandoned
        reference.assert_greedy(prompt, tokens)
        earlier.append(prompt + tokens)


def test_an_unfinished_reply_does_not_block_other_threads(plain):
    model = llm.load(plain, "cpu", precision="exact")
    unfinished, other = model.generate([1], 5), []
    tokens = [next(unfinished).token]
    thread = threading.Thread(target=lambda: other.extend(model.generate([2], 5)), daemon=True)
    thread.start()
    thread.join(HANG_SECONDS)
    Reference(plain).assert_greedy([2], tokens_of(other))
    Reference(plain).assert_greedy([1], tokens + tokens_of(unfinished))


def test_after_warming_up_nothing_is_compiled_or_recorded(plain, monkeypatch):
    model = llm.load(plain, "cpu", sequences=4)
    model.warm_up()
    programs = model.device._program_count
    monkeypatch.setattr(model.device, "_record", None)
    replies = []
    for seed, length in enumerate(np.random.default_rng(0).integers(1, 700, 8)):
        prompt = random_ids(length, 1000 + seed)
        replies.append(model.generate(prompt, 6, seed / 4, top_k=seed, top_p=0.5, seed=seed))
    assert len(list(zip(*replies, strict=True))) == 6
    assert model.device._program_count == programs


def test_after_one_reply_a_new_length_compiles_nothing_on_a_cpu(plain):
    model = llm.load(plain, Device("fresh", get_device("cpu").adapter))
    list(model.generate([1, 2], 2))
    programs = model.device._program_count
    for length in (1, 3, 8, 9, 33, 100, 513, 700):
        assert len(list(model.generate(random_ids(length, length), 2))) == 2
    assert model.device._program_count == programs > 0


def test_a_gpu_compiles_only_what_a_reply_needs_until_it_is_warmed_up(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    path = write_model(tmp_path / "wide.gguf", replace(SHAPES["tiny"], width=1024), types="Q4_0")
    device, driver = fake_gpu(
        target=Target(max_workgroup=256, shared_bytes=65536), compute_units=16
    )
    for method in ("translate", "load", "dispatch", "record", "replay"):  # only counted here
        setattr(driver.real, method, lambda *_: b"")
    model = llm.load(path, device, sequences=1, draft=None)
    list(model.generate([1, 2], 2))
    assert len(engine_of(model).steps) == 2
    model.warm_up()
    driver.calls.clear()
    for length in (1, 3, 9, 33, 100, 513, 700):
        assert len(list(model.generate(random_ids(length, length), 2))) == 2
    assert not driver.arguments_of("translate") and not driver.arguments_of("load")


def test_warming_up_meanwhile_lets_a_reply_through(plain):
    model = llm.load(plain, "cpu", precision="exact", draft=None)
    with model._requests.warming_up():
        Reference(plain).assert_greedy([1, 2], tokens_of(model.generate([1, 2], 3)))
        for thread in threading.enumerate():
            if thread.name == "anygpu-warm-up":
                thread.join()
    assert [bucket.tokens for bucket in sorted(model._runner.steps)] == [1, *SIZES[4:]]


def test_the_next_step_is_queued_before_a_token_is_read(plain):
    model = llm.load(plain, "cpu", precision="exact")
    model._runner.queues_work = True
    for options in ({}, {"logprobs": 0}):
        reply = model.generate([1], 9, **options)
        tokens = tokens_of([next(reply), next(reply)])
        assert reply._request.sequence.tokens == [1, *tokens]
        Reference(plain).assert_greedy([1], tokens + tokens_of(reply))
