"""Embed sentences with MiniLM. The first answer comes at once, and native code is swapped in."""

import statistics
import time

import torch
from transformers import AutoModel, AutoTokenizer

import stoker

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "Our boat departs from the port early in the morning.",
    "Knead the dough until it is smooth.",
    "A compiler turns source into machine code.",
]

batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
original = AutoModel.from_pretrained(NAME).eval()
model = stoker.compile(original)


@torch.no_grad()
def embed(model):
    states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1))


def milliseconds(model, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        embed(model)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


start = time.perf_counter()
vectors = embed(model)
how = "native already" if stoker.stats().native_calls else "eager; tracing in the background"
print(f"First answer after {time.perf_counter() - start:.2f} s ({how})")
for sentence, similarity in zip(SENTENCES, vectors @ vectors[0]):
    print(f"  {similarity:5.2f}  {sentence}")

if not stoker.wait():
    raise SystemExit(f"No native code:\n{stoker.stats()}")
print(f"Native code in place after {time.perf_counter() - start:.1f} s")
torch.testing.assert_close(embed(model), embed(original))
print(
    f"Before: {milliseconds(original, 30):.1f} ms a call. After: {milliseconds(model, 30):.1f} ms"
)
print(stoker.stats())
