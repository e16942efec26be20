"""Say what a picture shows, with ResNet-50 on the best device: python classify.py PICTURE

Needs `pip install ".[torch]" transformers pillow`, and downloads 100 MB once.
"""

import sys

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

NAME = "microsoft/resnet-50"

if len(sys.argv) != 2:
    sys.exit(__doc__)
try:
    picture = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
except OSError as error:
    sys.exit(f"cannot read the picture: {error}")

inputs = AutoImageProcessor.from_pretrained(NAME)(picture, return_tensors="pt")
model = torch.compile(AutoModelForImageClassification.from_pretrained(NAME), backend="anygpu")
chances, classes = model(**inputs).logits[0].softmax(0).topk(5)
for chance, index in zip(chances.tolist(), classes.tolist(), strict=True):
    print(f"{chance:6.1%}  {model.config.id2label[index]}")
