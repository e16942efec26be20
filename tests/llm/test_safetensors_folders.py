import numpy as np
import pytest
from model_files import damaged_copies, write_folder, write_gguf, write_json

from anygpu.llm._errors import ModelError
from anygpu.llm._files import SamplingDefaults, open_checkpoint
from anygpu.llm._text import tokenizer_of

GGUF_NAMES = ["token_embd.weight", "blk.0.attn_q.weight", "blk.0.attn_q.bias", "vision_tower.scale"]


@pytest.mark.parametrize("shards", [1, 3])
def test_tensors_have_gguf_names(tmp_path, shards):
    arrays = write_folder(tmp_path, shards)
    for source in (tmp_path, str(tmp_path), max(tmp_path.glob("*.safetensors"))):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.format, checkpoint.architecture) == ("safetensors", "llama")
        for name, array in zip(GGUF_NAMES, arrays.values(), strict=True):
            tensor = checkpoint.take(name, array.shape)
            assert tensor.type == f"F{8 * array.itemsize}"
            assert tensor.read_rows().tobytes() == array.tobytes()
        checkpoint.check_all_used()


def test_interleaved_heads(tmp_path):
    _, weight, bias, _ = write_folder(tmp_path).values()
    checkpoint = open_checkpoint(tmp_path)
    order = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    tensor = checkpoint.take("blk.0.attn_q.weight").interleave_heads(8)
    for start in range(17):
        for stop in range(start, 17):
            assert tensor.read_rows(start, stop).tobytes() == weight[order][start:stop].tobytes()
    vector = checkpoint.take("blk.0.attn_q.bias").interleave_heads(8)
    assert vector.read_rows().tobytes() == bias[order].tobytes()
    with pytest.raises(ModelError, match="no heads of size 6"):
        tensor.interleave_heads(6)


@pytest.mark.parametrize("keep_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, keep_index):
    write_folder(tmp_path, 3)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    if not keep_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"part 2 of 3.*model-00002"):
        open_checkpoint(tmp_path)


def test_an_index_cannot_reach_outside_its_folder(tmp_path):
    write_folder(tmp_path / "other")
    write_folder(tmp_path / "m", 2)
    index = {"weight_map": {"vision_tower.scale": "../other/model.safetensors"}}
    write_json(tmp_path / "m" / "model.safetensors.index.json", index)
    with pytest.raises(ModelError, match="is missing"):
        open_checkpoint(tmp_path / "m")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/", "Git LFS"),
        ("model.safetensors", lambda data: b"", "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"F16", b"X16"), "unknown type X16"),
        ("config.json", lambda data: data[:-2], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"{}", "lacks the setting model_type"),
        ("tokenizer.json", lambda data: data[:-9], "not valid JSON"),
        ("tokenizer.json", lambda data: b"{}", "damaged tokenizer"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, change, message):
    write_folder(tmp_path)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(ModelError, match=f"{file}.*{message}"):
        tokenizer_of(open_checkpoint(tmp_path))


def test_pickled_weights_are_refused(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled weights"):
        open_checkpoint(tmp_path)


def test_an_adapter_is_not_ignored(tmp_path):
    write_folder(tmp_path)
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    lora = write_gguf(tmp_path / "lora", {"general.type": "adapter"})
    for source in (tmp_path, tmp_path / "model.safetensors", lora):
        with pytest.raises(ModelError, match=r"an adapter.*as its lora"):
            open_checkpoint(source)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="holds an adapter"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_change_nothing(tmp_path, encoding):
    def load():
        checkpoint = open_checkpoint(tmp_path)
        ids = tokenizer_of(checkpoint).encode_chat([{"role": "user", "content": "é"}])
        return checkpoint.settings.values, list(checkpoint.tensors), ids

    write_folder(tmp_path, 2)
    (tmp_path / "chat_template.jinja").write_text("{% if 1 %}\na\n{% endif %}\nb\n")
    clean = load()
    for path in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert load() == clean


def test_settings_end_ids_and_sampling(tmp_path):
    write_folder(tmp_path)
    config = {"model_type": "llama", "eos_token_id": 1, "rope_theta": None, "heads": 0}
    write_json(tmp_path / "config.json", {**config, "rope_parameters": {"rope_theta": 10}})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [2, 3], "top_p": 0.9})
    added = {"eos_token": "<e>", "added_tokens_decoder": {"4": {"content": "<e>"}}}
    write_json(tmp_path / "tokenizer_config.json", added)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.end_ids == {1, 2, 3, 4}
    assert checkpoint.sampling == SamplingDefaults(top_p=0.9)
    assert checkpoint.settings.number("rope_theta", "rope_parameters.rope_theta") == 10.0
    with pytest.raises(ModelError, match=r"lacks the setting rope_theta$"):
        checkpoint.settings.number("{arch}.rope.freq_base", "rope_theta")
    with pytest.raises(ModelError, match="heads must be a positive integer"):
        checkpoint.settings.size("heads")
    write_json(tmp_path / "generation_config.json", {"do_sample": False, "temperature": 0.7})
    assert open_checkpoint(tmp_path).sampling.temperature == 0


def test_fuzzed_safetensors_load_or_give_one_line(tmp_path):
    write_folder(tmp_path)
    path, refused = tmp_path / "model.safetensors", 0
    for data in damaged_copies(path.read_bytes(), 400, seed=2):
        path.write_bytes(data)
        try:
            for tensor in open_checkpoint(tmp_path).tensors.values():
                assert tensor.read_rows().dtype == np.uint8
        except ModelError as error:
            assert str(error).isprintable() and "changed" not in str(error)
            refused += 1
    assert 100 < refused < 400
