"""Published models with their own weights, wholly on the device."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from compiling import compiled, nmse
from PIL import Image

pytestmark = [pytest.mark.oracle, pytest.mark.many_kernels]


def images(height, width):
    return {"pixel_values": torch.randn(1, 3, height, width)}


def sentences():
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return {"input_ids": torch.randint(1000, 30000, (2, 12)), "attention_mask": mask.long()}


def detr_without_timm(name):
    """The same weights, in the ResNet that transformers has itself."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        r"\.downsample\.0\.": ".shortcut.convolution.",
        r"\.downsample\.1\.": ".shortcut.normalization.",
    }
    for i in range(4):
        names[rf"\.layer{i + 1}\."] = f".encoder.stages.{i}.layers."
    for i in range(3):
        names[rf"\.conv{i + 1}\."] = f".layer.{i}.convolution."
        names[rf"\.bn{i + 1}\."] = f".layer.{i}.normalization."
    return {"config": config, "key_mapping": names}


MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda: images(64, 64)),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda: images(224, 224)),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", lambda: images(64, 96)),
    "distilbert/distilbert-base-uncased": ("AutoModel", sentences),
    "openai/whisper-tiny": ("AutoModel", lambda: {"input_features": torch.randn(1, 80, 3000)}),
}
# These two take longest to compile, and the example runs ResNet-50 anyway.
NAMES = [name for name in MODELS if "resnet" not in name or os.environ.get("ANYGPU_TEST_FULL")]


@pytest.mark.parametrize("name", NAMES)
def test_model_matches_eager_pytorch(name, device):
    kind, make_inputs = MODELS[name]
    options = detr_without_timm(name) if "detr" in name else {}
    model, report = getattr(transformers, kind).from_pretrained(
        name, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    inputs = make_inputs()
    model = model.encoder if "whisper" in name else model
    ours = compiled(model, device, fullgraph=True)
    with torch.no_grad():
        error = nmse(ours(**inputs), model(**inputs))
    print(f"{name} on {device}: NMSE {error:.1e}")
    assert 0 < error < 1e-6


def test_the_example_names_a_picture(tmp_path, monkeypatch, capsys):
    from sklearn.datasets import load_sample_image

    Image.fromarray(load_sample_image("flower.jpg")).convert("CMYK").save(tmp_path / "flower.jpg")
    monkeypatch.setenv("ANYGPU_DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", ["classify.py", str(tmp_path / "flower.jpg")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "classify.py"))
    assert "daisy" in capsys.readouterr().out
