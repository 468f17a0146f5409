"""Twenty seeded steps of fine-tuning MiniLM, which follow eager's through the swap."""

import copy

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import stoker

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A warm and clever film.", "Two hours I will never get back.", "Superb.", "Dull and slow."]

torch.manual_seed(0)
batch = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="pt")
labels = torch.tensor([1, 0, 1, 0])
start = AutoModelForSequenceClassification.from_pretrained(NAME).train()


def train(compile, swap=lambda: True):
    model = copy.deepcopy(start)
    run, optimizer, losses = compile(model), torch.optim.AdamW(model.parameters(), lr=2e-5), []
    torch.manual_seed(1)
    for step in range(20):
        loss = torch.nn.functional.cross_entropy(run(**batch).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        # Waiting is optional. It pins the step of the swap, for a run that has to repeat exactly.
        if step == 2:
            assert swap(), stoker.stats()
    return torch.stack(losses)


losses = train(lambda model: torch.compile(model, backend="stoker"), stoker.wait)
torch.testing.assert_close(losses, train(lambda model: model))
assert stoker.stats().native_calls >= 2 * 17
print(f"Loss: {losses[0]:.5f} to {losses[-1]:.5f}")
print(stoker.stats())
