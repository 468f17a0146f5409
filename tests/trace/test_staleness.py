"""A saved trace is never stale, in the process that made it or in a later one."""

import contextlib
import importlib
import os
import sys

import pytest
import torch
from support import forget, native, only_native_calls

import stoker

SOURCE = """
import torch
from torch import nn

GAIN = 2
TABLE = torch.arange(4.0)

def helper(x):
    return x + 1

def scaler(factor):
    return lambda x: x * factor

class Net(nn.Module):
    slope = 3

    def __init__(self):
        super().__init__()
        self.layer, self.act, self.scale, self.shift = nn.Linear(4, 4), nn.ReLU(), scaler(5), 1

    def finish(self, x):
        return x * self.slope

    def forward(self, x):
        y = self.act(self.layer(helper(x))) * GAIN + TABLE + self.shift
        return self.finish(self.scale(y))
"""
SYNC = {"policy": "sync", "strict": True}


class Program:
    def __init__(self, folder, patch):
        self.path, self.patch = folder / "stale_model.py", patch
        self.path.write_text(SOURCE)
        sys.modules.pop("stale_model", None)
        importlib.invalidate_caches()
        self.module = importlib.import_module("stale_model")
        self.net, self.x, self.mode = self.module.Net().eval(), torch.randn(2, 4), torch.no_grad

    def edit(self, old, new):
        self.path.write_text(SOURCE.replace(old, new))
        importlib.reload(self.module)
        self.net.__class__ = self.module.Net

    def set(self, name, value):
        setattr(self, name, value)

    def check(self, run):
        """How many traces a call that equals eager's needs."""
        before = stoker.stats().traces
        with self.mode(), only_native_calls():
            torch.testing.assert_close(run(self.x), self.net(self.x))
        return stoker.stats().traces - before


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Program(tmp_path, monkeypatch.setattr)


@contextlib.contextmanager
def autocast():
    with torch.no_grad(), torch.autocast("cpu"):
        yield


def set_cell(function, value):
    function.__closure__[0].cell_contents = value


CHANGES = {
    "edited method": lambda p: p.edit("x * self.slope", "x - self.slope"),
    "edited and reloaded function": lambda p: p.edit("x + 1", "x + 7"),
    "patched function": lambda p: p.patch(p.module, "helper", lambda x: x + 7),
    "replaced code": lambda p: p.patch(p.module.helper, "__code__", (lambda x: x + 7).__code__),
    "patched method": lambda p: p.patch(p.module.Net, "finish", lambda self, x: x - self.slope),
    "patched torch class": lambda p: p.patch(torch.nn.ReLU, "forward", lambda _, x: x.tanh()),
    "patched torch function": lambda p: p.patch(
        torch.nn.functional, "relu", lambda x, **_: x.tanh()
    ),
    "patched instance": lambda p: p.patch(p.net.act, "forward", torch.tanh),
    "added hook": lambda p: p.net.act.register_forward_hook(lambda _, __, y: y.tanh()),
    "added hook on the model": lambda p: p.net.register_forward_pre_hook(lambda _, x: x[0] + 6),
    "replaced submodule": lambda p: p.patch(p.net, "act", torch.nn.Tanh()),
    "attribute": lambda p: p.patch(p.net, "shift", 4),
    "class attribute": lambda p: p.patch(p.module.Net, "slope", 4),
    "global": lambda p: p.patch(p.module, "GAIN", 4),
    "closure cell": lambda p: set_cell(p.net.scale, 4),
    "global tensor of another shape": lambda p: p.patch(p.module, "TABLE", torch.ones(1)),
    "dtype": lambda p: (p.net.double(), p.set("x", p.x.double())),
    "grad mode": lambda p: (p.net.requires_grad_(False), p.set("mode", torch.enable_grad)),
    "inference mode": lambda p: p.set("mode", torch.inference_mode),
    "autocast": lambda p: p.set("mode", autocast),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_leads_to_a_new_trace(program, change, home):
    run = stoker.compile(program.net, options=SYNC)
    assert (program.check(run), program.check(run)) == (1, 0)
    [first] = home.glob("traces/*/*")
    CHANGES[change](program)
    assert program.check(run) == 1

    # Loaded afresh, the first trace has only its fingerprints to go by.
    for path in set(home.glob("traces/*/*")) - {first}:
        path.unlink()
    forget()
    assert program.check(stoker.compile(program.net, options=SYNC)) == 1


def test_a_rebound_global_tensor_and_new_weights_are_read_afresh(program, home):
    program.net.layer.bias.data.fill_(1234.5)
    run = stoker.compile(program.net, options=SYNC)
    program.check(run)
    program.module.TABLE, program.net.layer = torch.randn(4), torch.nn.Linear(4, 4)
    program.check(run)
    program.net = program.module.Net().eval()
    assert program.check(stoker.compile(program.net, options=SYNC)) == 0
    saved = b"".join(path.read_bytes() for path in home.glob("traces/*/*"))
    assert torch.tensor(1234.5).numpy().tobytes() not in saved


def test_another_library_version(program):
    program.module.__version__ = "1.0"
    program.check(stoker.compile(program.net, options=SYNC))
    assert program.check(stoker.compile(program.net, options=SYNC)) == 0
    program.module.__version__ = "1.1"
    assert program.check(stoker.compile(program.net, options=SYNC)) == 1


def test_other_functions_of_the_same_name_and_signature():
    x = torch.randn(3)
    for function in (lambda x: x + 1, lambda x: x + 2, lambda x, k=3: x + k, lambda x, k=4: x + k):
        with only_native_calls():
            torch.testing.assert_close(stoker.compile(function, options=SYNC)(x), function(x))
    assert stoker.stats().traces == 4


def test_a_changed_default_under_the_backend():
    def shifted(x, k=3):
        return x + k

    run, x = native(lambda x: shifted(x)), torch.zeros(2)
    for k in (3, 4):
        shifted.__defaults__ = (k,)
        with only_native_calls():
            assert run(x).tolist() == [k, k]


def test_the_same_code_over_other_globals(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(3)
    for gain in (2, 3):
        (tmp_path / f"gain{gain}.py").write_text(f"K = {gain}\ndef f(x):\n    return x * K\n")
        importlib.invalidate_caches()
        run = stoker.compile(lambda f, x: f(x), options=SYNC)
        with only_native_calls():
            torch.testing.assert_close(run(importlib.import_module(f"gain{gain}").f, x), x * gain)


@pytest.mark.parametrize("spoil", ["file", "folder", "owner", "bytes"])
def test_a_trace_that_others_could_have_written_is_refused(program, home, spoil, warnings_given):
    program.check(stoker.compile(program.net, options=SYNC))
    [path] = home.glob("traces/*/*")
    if spoil == "owner":
        if os.geteuid():
            pytest.skip("only root can give a file away")
        os.chown(path, 12345, 12345)
    elif spoil == "bytes":
        path.write_bytes(path.read_bytes()[:-9])
    else:
        (path if spoil == "file" else home).chmod(0o775)
    assert program.check(stoker.compile(program.net, options=SYNC)) == 1
    assert "a saved trace is refused" in warnings_given()[0]
