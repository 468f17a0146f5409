"""Training steps: python -m benchmarks.training step NAME."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import architectures, models
from benchmarks.probes import compiler, interleaved, main, until_native

STEPS = (
    *("MiniLM", "LoRA", "ResNet-18"),
    *("convolutions with batch norms", "graph network", "sparse embedding"),
)


class GraphNetwork(nn.Module):
    """Three rounds of messages along edges, which each node averages."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges
        degree = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target)))[:, None]
        for layer in self.layers:
            x = layer(x)
            x = (x.index_add(0, target, x[source]) / degree).relu()
        return x


class Predicts(nn.Module):
    """A language model's loss on a text."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def _workload(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    if name == "MiniLM":
        return models.load("MiniLM 4x32").model, (models.tokens(8, 32),)
    if name == "LoRA":
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
        adapted = peft.get_peft_model(models.load("distilgpt2 generate").model, config)
        return Predicts(adapted), (models.tokens(2, 32),)
    if name == "ResNet-18":
        sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
        net = architectures.made("ResNet", layer_type="basic", **sizes)
        return models.FirstOutput(net), (torch.randn(8, 3, 128, 128),)
    if name == "graph network":
        return GraphNetwork(), (torch.randn(5000, 64), torch.randint(5000, (2, 50_000)))
    if name == "sparse embedding":
        layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)
        bags = nn.EmbeddingBag(100_000, 64, sparse=True)
        return nn.Sequential(bags, *layers), (torch.randint(100_000, (512, 20)),)
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 32), (32, 64), (64, 128))
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block)), (
        torch.randn(32, 3, 32, 32),
    )


def _gradients(model: nn.Module) -> torch.Tensor:
    return torch.cat(
        [w.grad.to_dense().flatten() for w in model.parameters() if w.grad is not None]
    )


def step(name: str) -> dict[int, dict[str, list[float]]]:
    """Milliseconds by the number of threads. The optimizer is not compiled."""
    torch.manual_seed(0)
    (first, args), calls, gradients = _workload(name), {}, []
    for contender in ("eager", "stock", "stoker.compile"):
        run = compiler(contender)(model := copy.deepcopy(first).train())
        optimizer = torch.optim.SGD(model.parameters(), 0)

        def call(run: Callable[..., Any] = run, optimizer: Any = optimizer) -> None:
            optimizer.zero_grad()
            run(*args).square().mean().backward()
            optimizer.step()

        call()
        if contender == "stoker.compile":
            until_native(call)
        torch.manual_seed(0)
        call()
        gradients.append(_gradients(model))
        calls[contender] = call
    # Stock is left out, since it draws other random numbers.
    eager, _, ours = gradients
    if not torch.allclose(ours, eager, 1.3e-6, 1e-5):
        wide = copy.deepcopy(first).train().double()
        torch.manual_seed(0)
        wide(*(a.double() if a.is_floating_point() else a for a in args)).square().mean().backward()
        exact = _gradients(wide)
        assert (ours - exact).norm() <= 10 * (eager - exact).norm()
    found = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for call in (*calls.values(), *calls.values()):
            call()
        found[threads] = interleaved(calls, 20)
    return found


if __name__ == "__main__":
    main(globals())
