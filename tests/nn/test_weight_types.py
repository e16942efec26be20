"""Block formats: their bytes in and out, their special values, and what they refuse."""

import gguf
import numpy as np
import pytest

import anygpu as ag
from anygpu import quant
from anygpu._checks.case import Draw
from anygpu._checks.cases.quantize import TYPES as ENCODED
from anygpu._checks.weights import decoded, random_bytes
from anygpu.quant._formats import FORMATS


def test_every_type_that_gguf_decodes_is_here_with_its_size():
    for kind in gguf.quants._type_traits:
        format = FORMATS[kind.name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        assert format.row_bytes(256) == 256 // values * size


@pytest.mark.parametrize("type", ["F16", "Q5_1", "Q6_K", "MXFP4", "IQ2_XS", "Q2_0"])
def test_bytes_come_back_as_they_went_in(type):
    columns = 3 * FORMATS[type].block + 5 * FORMATS[type].dense
    raw = random_bytes(Draw(0), type, 38, columns)
    assert quant.from_bytes(raw, type, (2, 19, columns), "cpu").tobytes() == raw.tobytes()


@pytest.mark.parametrize("type", ENCODED)
def test_quantizing_gives_the_bytes_of_gguf(type):
    x = Draw(1).normal(21, 96)
    ours = np.frombuffer(quant.quantize(ag.asarray(x, device="cpu"), type).tobytes(), np.uint8)
    if type == "Q8_1":
        blocks = ours.reshape(-1, 36)
        scales = abs(x).reshape(-1, 32).max(1) / np.float32(127)
        sums = scales * blocks[:, 4:].view(np.int8).sum(1).astype(np.float32)
        assert (blocks[:, 2:4].copy().view(np.float16)[:, 0] == sums.astype(np.float16)).all()
        ours, type = np.delete(blocks, [2, 3], axis=1), "Q8_0"
    assert ours.tobytes() == gguf.quantize(x, gguf.GGMLQuantizationType[type]).tobytes()


@pytest.mark.parametrize("type", ["F8_E4M3", "MXFP4", "NVFP4"])
def test_every_value_of_a_small_float(type):
    format = FORMATS[type]
    raw = random_bytes(Draw(2), type, 256, format.block)
    raw[:, 0] = np.arange(256)
    ours = np.asarray(quant.from_bytes(raw, type, (256, format.block), "cpu").dequantize())
    with np.errstate(over="ignore"):
        expected = decoded(raw, type)
    # Devices may flush subnormal numbers, which the two lowest MXFP4 scales are.
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-37)


@pytest.mark.oracle
def test_the_reference_for_f8_equals_torch():
    torch, raw = pytest.importorskip("torch"), np.arange(256, dtype=np.uint8)[None]
    expected = torch.from_numpy(raw).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(decoded(raw, "F8_E4M3"), expected)


def test_a_codebook_serves_every_piece_of_a_matrix(monkeypatch):
    monkeypatch.setattr("anygpu.quant._loading._PIECE_BYTES_ON_CPU", 1)
    raw = random_bytes(Draw(3), "IQ2_XS", 40, 256)
    weight = quant.from_bytes(raw, "IQ2_XS", (40, 256), "cpu")
    np.testing.assert_array_equal(weight.dequantize(), decoded(raw, "IQ2_XS"))


@pytest.mark.parametrize(
    ("values", "type", "error", "text"),
    [
        (np.zeros((2, 256), "f4"), "Q4_K", ValueError, "quantized to Q8_0, .* not to Q4_K"),
        (np.zeros((2, 40), "f4"), "Q8_0", ValueError, "blocks of 32, but rows have 40"),
        (np.zeros((2, 32), "f4"), "Q9", ValueError, "unknown weight type 'Q9'"),
        (np.zeros((2, 32), "i4"), "Q8_0", TypeError, "floats, not int32"),
    ],
)
def test_what_cannot_be_quantized(values, type, error, text):
    with pytest.raises(error, match=text):
        quant.quantize(ag.asarray(values, device="cpu"), type)
