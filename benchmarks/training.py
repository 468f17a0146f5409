"""Training steps, of which little is products: python -m benchmarks.training step NAME."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import models
from benchmarks.probes import compiler, interleaved, main, until_native

STEPS = ("MiniLM", "convolutions with batch norms", "graph network", "sparse embedding")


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


def _workload(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    if name == "MiniLM":
        return models.load("MiniLM 4x32").model, (models.tokens(8, 32),)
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


def step(name: str) -> dict[int, dict[str, list[float]]]:
    """Milliseconds by the number of threads. The optimizer is not compiled."""
    torch.manual_seed(0)
    (first, args), calls, gradients = _workload(name), {}, []
    for contender in ("eager", "backend", "stoker.compile"):
        run = compiler(contender)(model := copy.deepcopy(first).train())
        optimizer = torch.optim.SGD(model.parameters(), 0)

        def call(run: Callable[..., Any] = run, optimizer: Any = optimizer) -> None:
            optimizer.zero_grad()
            run(*args).square().mean().backward()
            optimizer.step()

        call()
        # The backend leaves a graph with sparse gradients uncompiled.
        if contender != "eager" and (name, contender) != ("sparse embedding", "backend"):
            until_native(call)
        torch.manual_seed(0)
        call()
        gradients.append([w.grad.to_dense() for w in model.parameters() if w.grad is not None])
        calls[contender] = call
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)
    found = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for call in (*calls.values(), *calls.values()):
            call()
        found[threads] = interleaved(calls, 20)
    return found


if __name__ == "__main__":
    main(globals())
