"""What `llm.load` accepts, and what it refuses."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
from model_files import write_gguf, write_json
from reference_llama import Reference, nmse, random_ids, tokens_of
from safetensors.numpy import load_file, save_file

from anygpu import llm
from anygpu._runtime.discovery import get_device
from anygpu.llm._synthetic import write_model

IDS = random_ids(60)
MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 2048,
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("loading") / "dense.gguf", types="F32")


@pytest.fixture
def reference(dense):
    return Reference(dense)


def as_gguf(folder, reference, architecture="llama", **settings):
    metadata = reference.settings | {f"llama.{key}": value for key, value in settings.items()}
    return write_gguf(folder / "model.gguf", metadata, reference.weights, None, architecture)


def as_folder(folder, reference, **config):
    """With transformers' names, and its order of the rotating rows."""
    outer = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    tensors = {}
    for name, values in reference.weights.items():
        *block, module, kind = name.split(".")
        if module in ("attn_q", "attn_k"):
            pairs = values.reshape(-1, 32, 2, *values.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        place = f"model.layers.{block[1]}.{MODULES[module]}" if block else outer[module]
        tensors[f"{place}.{kind}"] = values
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", CONFIG | config)
    return folder


def assert_matches(source, reference, **options):
    model = llm.load(source, "cpu", precision="exact", **options)
    assert nmse(model.logits(IDS), reference.logits(IDS)) < 1e-10


@pytest.mark.parametrize("write", [as_gguf, as_folder])
def test_biases_and_a_tied_output(write, reference, tmp_path):
    random = np.random.default_rng(0)
    for name, values in list(reference.weights.items()):
        if name.startswith("blk.") and values.ndim == 2:
            bias = random.standard_normal(len(values), np.float32)
            reference.weights[name.replace(".weight", ".bias")] = bias
    del reference.weights["output.weight"]
    tied = {"tie_word_embeddings": True} if write is as_folder else {}
    assert_matches(write(tmp_path, reference, **tied), reference)


def test_suppressed_tokens_are_never_generated(reference, tmp_path):
    order = np.argsort(-reference.logits(IDS)[-1]).tolist()
    suppressed = [*order[:2], 10**6]
    write_json(tmp_path / "generation_config.json", {"suppress_tokens": suppressed})
    metadata = reference.settings | {"tokenizer.ggml.suppress_tokens": suppressed}
    gguf_file = write_gguf(tmp_path / "model.gguf", metadata, reference.weights)
    for source in (gguf_file, as_folder(tmp_path, reference)):
        model = llm.load(source, "cpu", precision="exact")
        assert tokens_of(model.generate(IDS, 1)) == [order[2]]
        assert tokens_of(model.generate(IDS, 1, logit_bias={order[0]: 100})) == [order[2]]


def test_saved_frequencies_and_a_vision_tower_are_skipped_but_no_other_tensor(tmp_path, reference):
    folder = as_folder(tmp_path, reference)
    file, junk = folder / "model.safetensors", np.ones(32, np.float32)
    known = ("model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.norm.weight")
    expected = llm.load(folder, "cpu").logits(IDS).tolist()
    tensors = load_file(file) | dict.fromkeys(known, junk)
    save_file(tensors, file)
    assert llm.load(folder, "cpu").logits(IDS).tolist() == expected
    save_file(tensors | {"model.layers.0.adapter.weight": junk}, file)
    with pytest.raises(llm.ModelError, match=r"does not use.*adapter"):
        llm.load(folder, "cpu")


def test_a_folder_must_say_that_its_output_is_tied(reference, tmp_path):
    del reference.weights["output.weight"]
    with pytest.raises(llm.ModelError, match=r"lacks the tensor output\.weight"):
        llm.load(as_folder(tmp_path, reference), "cpu")


def test_scaled_frequencies_in_gguf(reference, tmp_path):
    divisors = reference.weights["rope_freqs.weight"] = np.linspace(1, 8, 32, dtype=np.float32)
    reference.frequencies /= 2 * divisors
    scaling = {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    assert_matches(as_gguf(tmp_path, reference, **scaling), reference)


def test_a_sliding_window(reference, tmp_path):
    reference.window = 9
    folder = as_folder(tmp_path, reference, model_type="mistral", sliding_window=9)
    assert_matches(folder, reference)


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_quantizing_on_load(kind, dense, reference):
    wanted = gguf.GGMLQuantizationType[kind.upper()]
    for name, values in reference.weights.items():
        if values.ndim == 2:
            reference.weights[name] = gguf.dequantize(gguf.quantize(values, wanted), wanted)
    assert_matches(dense, reference, quantize=kind)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "falcon"}, "architecture 'falcon'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4.0}}, "low_freq_factor"),
        ({"rope_theta": 0}, "must be positive"),
        ({"partial_rotary_factor": 0.3}, "rotating 19 channels"),
        ({"hidden_act": "mish"}, "mish"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"num_hidden_layers": 10**12}, "lacks the tensor blk.2"),
        ({"num_hidden_layers": 1}, "does not use"),
        ({"intermediate_size": 256}, "settings imply"),
    ],
    ids=json.dumps,
)
def test_refused_settings_are_named(config, cause, reference, tmp_path):
    with pytest.raises(llm.ModelError, match=cause):
        llm.load(as_folder(tmp_path, reference, **config), "cpu")


def test_an_unsupported_type_is_refused_before_any_weight_is_read(reference, tmp_path):
    reference.weights["output.weight"] = np.zeros((512, 256), np.int8)
    reports = []
    with pytest.raises(llm.ModelError, match=r"output\.weight has the type I8"):
        llm.load(as_gguf(tmp_path, reference), "cpu", progress=lambda *r: reports.append(r))
    assert not reports


def test_progress_counts_every_byte(dense, reference):
    reports = []
    llm.load(dense, "cpu", progress=lambda *report: reports.append(report))
    total = sum(values.nbytes for values in reference.weights.values())
    assert reports[-1] == ("dense", total, total)


@pytest.mark.parametrize(
    ("name", "value"),
    [("precision", "f8"), ("quantize", "q3"), ("cache_type", 8), ("context", 0), ("context", 2049)],
)
def test_bad_options_are_named(dense, name, value):
    with pytest.raises(ValueError, match=name):
        llm.load(dense, "cpu", **{name: value})


def test_the_cache_follows_the_precision(dense):
    for options, dtype in (
        ({}, np.float16),
        ({"precision": "exact"}, np.float32),
        ({"cache_type": "f32"}, np.float32),
    ):
        assert llm.load(dense, "cpu", **options)._runner.states.of_layers[0].dtype == dtype


def test_the_context_is_fitted_to_memory(reference, tmp_path, monkeypatch):
    path, device = as_gguf(tmp_path, reference, context_length=10**6), get_device("cpu")
    assert llm.load(path, device).context == 16384

    def with_free(megabytes, **options):
        memory = device._pool.used + (megabytes << 20)
        offered = dataclasses.replace(device.capabilities, memory_bytes=memory)
        with monkeypatch.context() as patch:
            patch.setattr(type(device), "capabilities", offered)
            return llm.load(path, device, **options)

    assert 2000 < with_free(24).context < 8000  # a token takes 1 KiB
    with pytest.raises(MemoryError, match=r"has 24 MiB free; a context of [\d,]+ would fit"):
        with_free(24, context=50_000)
    with pytest.raises(MemoryError, match=r"6 MiB of weights.*has 4 MiB free; use a smaller"):
        with_free(4)


def test_nan_logits_are_an_error(device, reference, tmp_path):
    reference.weights["blk.1.ffn_up.weight"][3, 3] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        tokens_of(llm.load(as_gguf(tmp_path, reference), device).generate([1], 3))
