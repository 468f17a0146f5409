"""A compiled model beside an eager twin, and all that users do to a model between its calls.

It uses only stoker's public names, so it can be run against a release.
"""

import contextlib
import copy
import os
import random
import tempfile
import threading
import warnings
from unittest import mock

import torch
from torch import nn

import stoker

WIDTH, GAIN = 128, 1.0


def _thermostat():
    temperature = float("2")

    def cooled(x):
        return x / temperature

    def scale(factor):
        nonlocal temperature
        temperature = temperature * factor

    return cooled, scale


cooled, scale_temperature = _thermostat()


class Block(nn.Module):
    slope = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(WIDTH, WIDTH), nn.Tanh()

    def forward(self, x):
        return self.act(self.linear(x)) * self.slope


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.shift, self.settings, self.gains = 0.5, {}, [1.0]

    def forward(self, x):
        y = cooled(self.blocks(x)) * GAIN * self.settings.get("gain", 1) * self.gains[-1]
        return y + (self.shift if self.training else abs(-2))

    def embed(self, x):
        return self(x).mean(0)


class Negated(Net):
    def embed(self, x):
        return -self(x)[0]


class Pipeline:
    def __init__(self, net):
        self.net, self.rate = net, 1

    def __call__(self, x):
        return self.net(x) * self.rate


@contextlib.contextmanager
def _set(holder, name, value):
    """By plain assignment, which `mock` does not use to undo."""
    before = getattr(holder, name)
    setattr(holder, name, value)
    yield
    setattr(holder, name, before)


@contextlib.contextmanager
def _between(change, undo):
    change()
    yield
    undo()


def _twice(factor):
    return lambda: [scale_temperature(factor) for _ in range(2)]


def _doubling(module, _, result):
    return result * 2 if isinstance(module, nn.Linear) else None


# Each lasts for a while. These change what both models share.
SHARED = {
    "a float in a closure": lambda: _between(_twice(0.5), _twice(2.0)),
    "a global": lambda: mock.patch.dict(globals(), GAIN=3.0),
    "a global that hides a builtin": lambda: mock.patch.dict(globals(), abs=float),
    "a class's attribute": lambda: _set(Block, "slope", 0.5),
    "a class's forward": lambda: _set(Block, "forward", lambda self, x: self.linear(x).sin()),
    "a class's method": lambda: _set(Net, "embed", lambda self, x: self(x).sum(0)),
    "a function's code": lambda: _set(Block.forward, "__code__", (lambda self, x: x * 2).__code__),
    "torch's function": lambda: _set(torch, "tanh", torch.sin),
    "a hook for all modules": lambda: nn.modules.module.register_module_forward_hook(_doubling),
}
# These are made to each side's model and pipeline.
OWN = {
    "an attribute": lambda net, _: _set(net, "shift", 4.0),
    "a dictionary": lambda net, _: _between(
        lambda: net.settings.update({"gain": 3}), lambda: setattr(net, "settings", {})
    ),
    "a list": lambda net, _: _between(lambda: net.gains.append(2.0), net.gains.pop),
    "the mode": lambda net, _: _between(net.eval, net.train),
    "a submodule": lambda net, _: _set(net.blocks[1], "act", nn.Sigmoid()),
    "an instance's forward": lambda net, _: mock.patch.object(net.blocks[2], "forward", torch.neg),
    "the model's class": lambda net, _: _set(net, "__class__", Negated),
    "a layer's hook": lambda net, _: net.blocks[0].linear.register_forward_hook(_doubling),
    "the model's hook": lambda net, _: net.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "a pipeline's attribute": lambda _, pipeline: _set(pipeline, "rate", 3),
    "a frozen layer": lambda net, _: _between(
        lambda: net.blocks[3].requires_grad_(False), net.blocks[3].requires_grad_
    ),
}


def _fused_step(layer, row, values):
    layer.weight.grad = torch.zeros(WIDTH, WIDTH)
    layer.weight.grad[row] = layer.weight[row] - values
    torch.optim.SGD([layer.weight], lr=1, fused=True).step()
    layer.weight.grad = None


def _edited(layer, row, values):
    return layer.weight.detach().index_copy(0, torch.tensor([row]), values[None])


def _new(layer, *edit):
    return nn.Parameter(_edited(layer, *edit), layer.weight.requires_grad)


# Each gives one row of a layer's weight new values.
WRITES = {
    "indexing": lambda layer, row, values: layer.weight[row].copy_(values),
    "`.data`": lambda layer, row, values: layer.weight.data[row].copy_(values),
    "a new `.data`": lambda layer, *edit: setattr(layer.weight, "data", _edited(layer, *edit)),
    "numpy": lambda layer, row, values: layer.weight.detach().numpy().__setitem__(row, values),
    "a fused optimizer": _fused_step,
    "load_state_dict": lambda layer, *edit: layer.load_state_dict(
        {"weight": _edited(layer, *edit)}, strict=False
    ),
    "a new parameter": lambda layer, *edit: setattr(layer, "weight", _new(layer, *edit)),
    "swap_tensors": lambda layer, *edit: torch.utils.swap_tensors(layer.weight, _new(layer, *edit)),
}
ENTRIES = {
    "call": lambda side, x: side.model(x),
    "method": lambda side, x: side.model.embed(x),
    "pipeline": lambda side, x: side.pipeline(x),
}


class Difference(AssertionError):
    """Its first argument is the latest thing that was done."""


class Side:
    def __init__(self, net, wrap):
        self.net, self.model, self.pipeline = net, wrap(net), wrap(Pipeline(net))


class Twins:
    """`traced` has the changes under which a call may lead to a trace. Under others, and under
    several, it uses any trace that claims to fit, which keeps the number of builds bounded."""

    def __init__(self, seed, traced):
        self.chance, self.traced = random.Random(seed), traced
        torch.manual_seed(seed)
        options = {"freeze": bool(seed % 2)}
        self.wrap = lambda model: stoker.compile(model, options=options, recompile_limit=1000)
        self.ours = Side(net := Net(), self.wrap)
        self.theirs = Side(copy.deepcopy(net), lambda model: model)
        self.changes, self.latest = {}, "nothing"

    def run(self, steps):
        actions = {
            **{self.call: 60, self.train: 6, self.change: 10, self.undo: 16, self.write: 4},
            **{self.swap: 3, self.threads: 0.5, self.fork: 0.1, self.copy: 0.1},
        }
        try:
            with _thread_with_a_log():
                for action in self.chance.choices([*actions], [*actions.values()], k=steps):
                    action()
        except Difference:
            raise
        except Exception as error:
            raise Difference(self.latest, error) from error
        finally:
            while self.changes:
                self.undo()

    def call(self, mode=None):
        mode = mode or self.chance.choices([torch.no_grad, torch.inference_mode], [9, 1])[0]
        entry, x = self.chance.choice([*ENTRIES]), torch.randn(4, WIDTH)
        with mode(), self._stance(mode is torch.no_grad and entry == "call"):
            found = [ENTRIES[entry](side, x) for side in (self.ours, self.theirs)]
        torch.testing.assert_close(*found)

    def train(self):
        x, found, meddles = torch.randn(4, WIDTH), [], self.chance.random() < 0.2
        self.latest = "a write before the backward pass" if meddles else self.latest
        for side in (self.ours, self.theirs):
            with self._stance(False):
                loss = side.model(x.requires_grad_()).square().sum()
            with torch.no_grad():
                side.net.blocks[1].linear.weight.neg_() if meddles else None
            try:
                weights = [each for each in side.net.parameters() if each.requires_grad]
                found.append(torch.autograd.grad(loss, [x, *weights], allow_unused=True))
            except RuntimeError as error:
                found.append(["inplace" in str(error)])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)

    def change(self):
        name = self.chance.choice([*SHARED, *OWN])
        # Two changes to one thing would have to be undone in order.
        if name in self.changes or (name in SHARED and self.changes.keys() & SHARED.keys()):
            return
        self.latest, self.changes[name] = name, contextlib.ExitStack()
        ours = self.chance.choice([self.ours.net, self.ours.model]), self.ours.pipeline
        for given in [()] if name in SHARED else [ours, (self.theirs.net, self.theirs.pipeline)]:
            self.changes[name].enter_context((SHARED | OWN)[name](*given))

    def undo(self):
        if self.changes:
            self.latest = self.chance.choice([*self.changes])
            self.changes.pop(self.latest).close()

    @torch.no_grad()
    def write(self):
        route, block = self.chance.choice([*WRITES]), self.chance.randrange(4)
        edit = self.chance.randrange(WIDTH), torch.randn(WIDTH) / 10
        self.latest = f"a write through {route}"
        for side in (self.ours, self.theirs):
            WRITES[route](side.model.blocks[block].linear, *edit)

    def swap(self):
        stoker.wait(600)

    def threads(self):
        errors = []

        def calls():
            try:
                with torch.no_grad():
                    for x in inputs:
                        torch.testing.assert_close(self.ours.model(x), self.theirs.model(x))
            except Exception as error:
                errors.append(error)

        inputs, threads = torch.randn(3, 4, WIDTH), [threading.Thread(target=calls) for _ in "123"]
        inputs = [each.clone() for each in inputs]
        with self._stance(True):
            for act in (threading.Thread.start, threading.Thread.join):
                [*map(act, threads)]
        if errors:
            raise errors[0]

    def fork(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            # A plain fork runs the finalizers of other threads, so the log's are switched off.
            _Line.in_fork = True
            pid = os.fork()
        if not pid:
            status = 1
            try:
                self.call(torch.no_grad)
                status = 0
            finally:
                os._exit(status)
        _Line.in_fork = False
        assert os.waitpid(pid, 0)[1] == 0, "a forked child's answer differs"

    def copy(self):
        if not self.changes:
            self.latest, self.ours.model = "a copy", copy.copy(self.ours.model)

    def _stance(self, is_usual):
        may_trace = not self.changes or (is_usual and [*self.changes] in ([n] for n in self.traced))
        return torch.compiler.set_stance("default" if may_trace else "eager_on_recompile")


class _Line:
    """It is written when it is dropped, as a buffered file's would be."""

    in_fork = False

    def __init__(self, path):
        self.path = path

    def __del__(self):
        if not self.in_fork:
            with open(self.path, "a") as log:
                log.write("once\n")


@contextlib.contextmanager
def _thread_with_a_log():
    def work():
        local.line = _Line(log.name)
        begun.set()
        ended.wait()

    local, begun, ended = threading.local(), threading.Event(), threading.Event()
    with tempfile.NamedTemporaryFile("r") as log:
        (thread := threading.Thread(target=work)).start()
        begun.wait()
        try:
            yield
        finally:
            ended.set()
            thread.join()
        if (written := log.read()) != "once\n":
            raise Difference("another thread's log", f"it holds {written!r}")
