"""Image classification: python examples/classify.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForImageClassification

import stoker

name = sys.argv[1] if sys.argv[1:] else "google/vit-base-patch16-224"
original = AutoModelForImageClassification.from_pretrained(name).eval()
model = stoker.compile(original)
pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))

with torch.no_grad():
    expected = model(pixels).logits
    assert stoker.wait(), stoker.stats()
    logits = model(pixels).logits

assert stoker.stats().native_calls and logits.argmax() == expected.argmax()
print(
    model.config.id2label[int(logits.argmax())], f"(within {(logits - expected).abs().max():.0e})"
)
print(stoker.stats())
