"""`stats()` says what runs where, and why anything does not."""

import contextlib
import copy
import functools
import gc
import inspect
import io
import logging
import os
import pty
import subprocess
import sys
import warnings

import pytest
import torch
from support import free_port, native, only_native_calls, run_script
from torch import nn

import stoker
from stoker._tracing import causes

X = torch.linspace(-1, 1, 12).view(3, 4)
SYNC = {"policy": "sync"}
SCALE = 2


def line_of(text):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    [number] = (at for at, line in enumerate(lines, 1) if line.endswith(f"# {text}"))
    return f"test_reasons.py:{number}"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x, power=1):
        y = self.layers(x) ** power * SCALE
        return -y if self.training else y


@torch.no_grad()
def test_each_graph_has_its_own_name_line_sizes_and_calls():
    run = stoker.compile(net := Net(), options=SYNC)  # wrapped
    [row] = stoker.stats().graphs
    assert "never been called" in row.reason and row.where.endswith(line_of("wrapped"))
    assert stoker.wait(0)
    with only_native_calls():
        for _ in range(3):
            run(X)  # first
        net.eval()
        run(X)  # second
    first, second = stoker.stats().graphs
    assert (first.name, first.calls, first.inputs, first.reason) == (
        "Net",
        3,
        "float32[3, 4]",
        None,
    )
    assert (second.name, second.calls, second.state) == ("Net #2", 1, "native")
    assert first.where.endswith(line_of("first")) and second.where.endswith(line_of("second"))
    assert second.reason.endswith(
        f"{line_of('second')}, because `self.training` changed from True to False"
    )
    assert all(text in str(stoker.stats()) for text in (second.reason, first.where, first.inputs))


CAUSES = {
    "`x.shape` changed from [3, 4] to [2, 4]": lambda *_: ((X[:2],), {}),
    "`x.dtype` changed from torch.float32 to torch.float64": lambda *_: ((X.double(),), {}),
    "`kwargs` changed from 0 items to 1 item": lambda *_: ((X,), {"power": 2}),
    "SCALE` changed from 2 to 3": lambda _, patch: patch.setitem(globals(), "SCALE", 3),
    "a forward hook of `self.layers[0]` was added or removed": (
        lambda net, _: net.layers[0].register_forward_hook(lambda *_: None) and None
    ),
    "`self.layers[0]` has gained 'forward'": (
        lambda net, _: setattr(net.layers[0], "forward", torch.neg)
    ),
    "`self.layers[0].bias` changed from a tensor to None": (
        lambda net, _: setattr(net.layers[0], "bias", None)
    ),
    "`Net.forward` has changed": lambda _, patch: patch.setattr(Net, "forward", lambda _, x: x),
    "whether gradients are computed changed from False to True": (
        lambda *_: torch.set_grad_enabled(True) and None
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
@torch.no_grad()
def test_a_new_trace_names_what_changed(cause, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path_factory.getbasetemp() / "causes"))
    run = stoker.compile(net := Net(), options=SYNC)
    with only_native_calls():
        run(X)
    args, kwargs = CAUSES[cause](net, monkeypatch) or ((X,), {})
    traces = run._stoker_call._stoker_router.table.traces
    assert causes.of_a_miss(traces, (net, args, kwargs), inner=False).endswith(cause)


class Broken(Net):
    def forward(self, x, how):
        x = self.layers(x)
        if how == "print":
            print(end="")  # print
        elif x.sum() > 0:  # branch
            x = -x
        return x.cos()


@pytest.mark.parametrize("compile", [stoker.compile, native], ids=["compile", "backend"])
@pytest.mark.parametrize(
    ("how", "what", "advice"),
    [
        ("print", "`print`", "move it out"),
        ("branch", "a branch on a tensor's value", "torch.where"),
    ],
)
@torch.no_grad()
def test_a_graph_break_names_its_line_and_the_cure(compile, how, what, advice):
    run = compile(Broken(), options=SYNC)
    with only_native_calls():
        run(X, how)
    reason = stoker.stats().graphs[0].reason
    assert all(part in reason for part in (f"{what} at ", line_of(how), advice)), reason
    assert len({graph.name for graph in stoker.stats().graphs}) == len(stoker.stats().graphs) > 1


@torch.no_grad()
def test_a_decorated_forward_has_its_modules_name():
    def decorated(function):
        @functools.wraps(function)
        def wrapped_func(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapped_func

    class Decorated(Net):
        forward = decorated(Net.forward)

    native(Decorated())(X)
    assert [graph.name for graph in stoker.stats().graphs] == ["Decorated"]


@torch.no_grad()
def test_a_pending_row_says_what_it_waits_for():
    run, seen = stoker.compile(lambda x: x * 91.5), set()
    run(X)
    while not stoker.wait(0.02):
        seen |= {graph.reason for graph in stoker.stats().graphs if graph.state == "pending"}
    for doing in ("is being traced", "is building it"):
        assert any(doing in reason and "test_reasons.py:" in reason for reason in seen), seen


@torch.no_grad()
def test_a_function_is_not_native_while_its_modules_are_not():
    run = stoker.compile(Broken(), options={"policy": "offline"})
    for _ in range(3):
        run(X, "print")
        stoker.wait(200)
    assert {graph.state for graph in stoker.stats().graphs} == {"eager"}
    assert "stoker run" in stoker.stats().graphs[-1].reason


def test_a_trainer_in_eval_mode_is_not_told_to_use_no_grad(warnings_given):
    run = stoker.compile(Net().eval())
    run(X).sum().backward()
    gc.collect()
    assert stoker.wait(200) and not warnings_given()


@pytest.mark.parametrize("action", ["always", "ignore", "error"])
def test_a_warning_comes_once_and_obeys_pythons_filters(action, monkeypatch, warnings_given):
    monkeypatch.setenv("STOKER_SERVER", f"localhost:{free_port()}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings(action, module="stoker")
        for function in (torch.sin, torch.cos):
            torch.testing.assert_close(torch.compile(function, backend="stoker")(X), function(X))
            raises = action == "error" and function is torch.sin
            with pytest.raises(UserWarning) if raises else contextlib.nullcontext():
                assert not stoker.wait(200)
    ours = [each for each in caught if str(each.message).startswith("stoker: ")]
    assert len(ours) == (action == "always") and len(warnings_given()) == (action != "ignore")
    assert all(each.filename.endswith("test_reasons.py") for each in ours)


def test_a_warning_is_not_shown_twice_beside_logging(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    with warnings.catch_warnings(record=True) as caught:
        stoker._log.warn_once("cause", "once")
    assert (capsys.readouterr().err, caught) == ("stoker: once\n", [])


def test_a_long_wait_shows_what_it_waits_for_at_a_terminal():
    script = (
        "import stoker, torch\nstoker.compile(lambda x: x * 92.5)(torch.ones(3))\nstoker.wait()"
    )
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown:
        subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True)
        text = shown.read(65536).decode()
    os.close(terminal)
    assert "stoker: waiting" in text and "<lambda> at <string>:2" in text
    assert text.endswith("\r\x1b[K")


@torch.no_grad()
def test_a_saved_model_loads_without_stoker_and_a_copy_stays_compiled(tmp_path):
    net = nn.Sequential(nn.Linear(4, 4))
    run, patched = stoker.compile(net, options=SYNC), copy.deepcopy(net)
    patched.forward = stoker.compile(patched.forward)
    torch.save((run, net, patched, stoker.compile(torch.neg), X), file := io.BytesIO())
    assert b"stoker" not in file.getvalue()
    (tmp_path / "saved").write_bytes(file.getvalue())
    loading = f"""
        import sys
        sys.modules["stoker"] = None
        run, net, patched, neg, x = torch.load("{tmp_path}/saved", weights_only=False)
        assert run is net
        print([run(x).tolist(), (-neg(patched(x))).tolist()])
    """
    torch.testing.assert_close(torch.tensor(run_script(loading)), net(X).expand(2, -1, -1))
    for other in (copy.deepcopy(run), copy.copy(run)):
        with only_native_calls():
            torch.testing.assert_close(other(X), net(X))
    assert copy.deepcopy(run)[0].weight is not net[0].weight
