"""Python is replayed exactly or is a graph break. Most cases share one graph, which doubles."""

import contextlib
import functools
import os
import random
import re
import types
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from support import native, only_native_calls
from torch import nn
from torch.autograd import forward_ad

import stoker
from stoker._torch import versions

X = torch.arange(3.0)
SYNC = {"policy": "sync", "verify": False}
BACKEND = functools.partial(torch.compile, backend="stoker", options=SYNC, dynamic=False)
OWN = functools.partial(stoker.compile, options=SYNC, dynamic=False)
both_routes = pytest.mark.parametrize(
    "compile", [BACKEND, pytest.param(OWN, marks=pytest.mark.slow)], ids=["backend", "own"]
)


class Box:
    def __init__(self, **given):
        vars(self).update(given)

    def __repr__(self):
        return repr(vars(self))


class Rows(list):
    pass


class Tags(set):
    pass


class Finalised:
    def __del__(self):
        pass


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        return True


class Indifferent(Forgiving):
    def __exit__(self, *_):
        pass


@contextlib.contextmanager
def ignoring():
    try:  # noqa: SIM105
        yield
    except IndexError:
        pass


@contextlib.contextmanager
def tidying():
    try:
        yield
    finally:
        pass


@functools.cache
def constant(name):
    return name.upper()


@functools.cache
def shared(name):
    return [name]


def with_a_closure():
    seen = []

    class Recorder:
        def record(self):
            seen.append("a")

    return Box(kind=Recorder, seen=seen)


def letters():
    return OrderedDict.fromkeys("abc")


def rotate(state):
    state.move_to_end(next(iter(state)))


def program(source):
    """The lines act on `s`, and may set the result `r`."""
    lines = ["def step(s, x):", "r = None", *source.split("\n"), "return r, x * 2"]
    exec(compile("\n    ".join(lines), __file__, "exec"), globals(), scope := {})
    return scope["step"]


def story(step, make, between=lambda _: None):
    random.seed(0), np.random.seed(0)
    state, seen = make(), []
    for _ in range(3):
        try:
            result, doubled = step(state, X)
        except Exception as error:
            result, doubled = type(error), None
        seen.append(re.sub(r" at 0x\w+", "", repr((result, doubled, state))))
        between(state)
    return seen, random.random(), np.random.random()


REPLAYED = {
    "list": (lambda: ["a"], "s.append('b'); s += ['c']; del s[0]; s.reverse()"),
    "subclass of list": (Rows, "s.append('a')"),
    "dict": (lambda: {"a": "", "b": ""}, "s['a'] = s.pop('a')", lambda s: s.update(b=s.pop("b"))),
    "dict that grew": (dict, "s.pop('a', '')", lambda s: s.update({"a": "", str(len(s)): ""})),
    "OrderedDict": (letters, "s.move_to_end('a')", rotate),
    "order of an OrderedDict": (letters, "r = list(s)", rotate),
    "defaultdict": (
        lambda: defaultdict(str),
        "r = s['a']",
        lambda s: (s.clear(), setattr(s, "default_factory", list)),
    ),
    "deque": (deque, "s.appendleft('a')"),
    "attribute": (lambda: Box(a=""), "s.a += 'a'; s.b = [s.a]"),
    "scalar results": (list, "r = None, ..., True, 1, 1.5, 1j, 'a', b'a', int, torch.int8"),
    "containers": (list, "r = (1,), [2], {3: 4}, {5}, frozenset([6]), range(2), slice(1), x.shape"),
    "collections": (list, "r = OrderedDict(a=1), defaultdict(int), deque([1, 2, 3], 2), Rows()"),
    "views": (letters, "r = [*map(list, (s.keys(), s.items()))], {'a': 1}.values()"),
    "objects": (list, "r = Box(a=1), ValueError('a'), functools.partial(max, 1)"),
    "order of a new set": (lambda: [3, 1, 2], "r = list(set(s))"),
    "generator that is used up": (lambda: ["a"], "r = [*(each * 2 for each in s)]"),
    "cached constant": (list, "r = constant('a')"),
    "numpy on numbers": (
        list,
        "r = [float(f(2.5)) for f in (np.ceil, np.cos, np.exp, np.floor, np.log, np.log2)]\n"
        "r += [float(np.log10(3) + np.power(2, 3) + np.prod((2, 3)) + np.sin(1) + np.sqrt(2))]",
    ),
    "handlers that no operator reaches": (
        list,
        "try:\n    with tidying(), Indifferent():\n        return None, x * 2\n"
        "except (KeyError, StopIteration):\n    pass\nfinally:\n    s.append('a')",
    ),
}
CAUGHT = "may catch", lambda: torch.tensor([1])
BROKEN = {
    "bounded deque": ("maxlen", lambda: deque("ab", 2), "s.append('c')"),
    "set": ("change to a `set`", lambda: {"a"}, "s -= {'a'}"),
    "repeated list": (r"\*=", lambda: ["a"], "s *= 2"),
    "iterator": ("change to a", lambda: iter(range(9)), "r = next(s)"),
    "closure": ("no path", with_a_closure, "s.kind().record()"),
    "attribute's place": ("set again", lambda: Box(a="", b=""), "del s.a; s.a = ''"),
    "generator": ("`generator` that outlives", list, "r = (s.append(c) for c in 'ab')"),
    "lazy map": ("outlives", list, "r = map(s.append, 'ab')"),
    "subclass of set": ("is a set", list, "r = Tags(); r.add('a')"),
    "finaliser": ("__del__", list, "Finalised()"),
    "cached list": ("cached function `shared`", list, "r = shared('a') is shared('a')"),
    "numpy's stream": ("numpy's `rand`", list, "r = np.random.rand(2)"),
    "numpy's division": ("numpy's `truediv`", lambda: np.arange(3), "r = s / 3"),
    "except": (*CAUGHT, "try: r = x[s]\nexcept KeyError: pass\nexcept LookupError: r = 'no'"),
    "bare except": (*CAUGHT, "try: r = x[s]\nexcept: r = 'no'"),
    "suppress": (*CAUGHT, "with contextlib.suppress(IndexError): r = x[s]"),
    "manager": (*CAUGHT, "with Forgiving(): r = x[s]"),
    "generated manager": (*CAUGHT, "with ignoring(): r = x[s]"),
    "assert": ("Data.dependent", CAUGHT[1], "assert s < 3, 'too large'"),
    "torch's assert": ("(?i)assert|data.dependent", CAUGHT[1], "torch._assert(s < 3, 'too large')"),
}


@both_routes
@pytest.mark.parametrize("name", REPLAYED)
def test_what_is_replayed_is_one_graph(name, compile):
    make, source, *between = REPLAYED[name]
    expected = story(step := program(source), make, *between)
    # These versions of Dynamo have a graph break of their own there.
    breaks = {"OrderedDict": versions.since(14), "objects": not versions.since(13)}.get(name)
    with only_native_calls():
        assert story(compile(step, fullgraph=not breaks), make, *between) == expected
    assert stoker.stats().native_calls == 3


@both_routes
@pytest.mark.parametrize("name", BROKEN)
def test_the_rest_is_a_graph_break(name, compile):
    reason, make, source = BROKEN[name]
    step = program(source)
    between = (lambda s: s.add_(4)) if make is CAUGHT[1] else (lambda _: None)
    with pytest.raises(Exception, match=reason):
        native(program(source), fullgraph=True)(make(), X)
    # Whatever is still compiled is beside the point here, so nothing is built.
    compiled = compile(step, options={"policy": "off" if compile is BACKEND else "sync"})
    assert story(compiled, make, between) == story(step, make, between)


@both_routes
@pytest.mark.parametrize("text", ["repr({})", "str({})", "f'{{{}}}'", "repr([{}])"])
def test_objects_of_one_class_read_differently(text, compile):
    one, other = text.format("s[0]"), text.format("s[1]")
    step, state = program(f"x = x + len({one}) + ({one} == {other})"), [Forgiving(), Forgiving()]
    torch.testing.assert_close(compile(step)(state, X), step(state, X))


def test_a_break_says_why():
    def checked(x):
        assert x.sum() > 0
        return x * 2

    def drawn(x):
        return x * 2, np.random.rand()

    for function in (checked, drawn):
        run = stoker.compile(function, options={"policy": "offline"})
        run(X), stoker.wait(100), run(X)
    reasons = " ".join(str(graph.reason) for graph in stoker.stats().graphs)
    assert "an `assert` on a tensor's value at" in reasons and "numpy's `rand` at" in reasons


def test_an_operator_that_cannot_be_traced_raises_its_own_error():
    def joined(log, x, y):
        log.append("began")
        return torch.cat([x, y], 3)

    with pytest.raises(IndexError, match="Dimension out of range") as caught:
        native(joined)(log := [], X, X)
    assert log == ["began"] and "from user code" not in str(caught.value)
    assert stoker.stats().eager_calls == 1


def negated(self, x):
    return -x


def hook(module, args, result):
    return -result


CHANGES = {
    "code of a method": lambda s: setattr(s.Helper.apply, "__code__", negated.__code__),
    "code of a new object's method": lambda s: setattr(s.New.apply, "__code__", negated.__code__),
    "method of a new object": lambda s: setattr(s.New, "apply", negated),
    "code of forward": lambda s: setattr(s.Layer.forward, "__code__", negated.__code__),
    "hidden submodule": lambda s: vars(s.model).update(layer=torch.neg),
    "hidden by a property": lambda s: setattr(
        type(s.model), "layer", property(lambda _: torch.neg)
    ),
    "hook": lambda s: s.model.layer.register_forward_hook(hook),
    "hook for all": lambda s: s.undo.enter_context(
        nn.modules.module.register_module_forward_hook(
            lambda module, args, result: -result if type(module) is s.Layer else None
        )
    ),
    "environment": lambda s: os.environ.update(NEGATED_IN_A_TEST="yes"),
}


@both_routes
@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_noticed(name, compile, monkeypatch):
    class Helper:
        def apply(self, x):
            return x

    class New:
        def apply(self, x):
            return x

    class Layer(nn.Module):
        def forward(self, x):
            return -x if os.environ.get("NEGATED_IN_A_TEST") else x

    class Model(nn.Module):
        def forward(self, x):
            return New().apply(helper.apply(self.layer(x))) * 2

    monkeypatch.setenv("NEGATED_IN_A_TEST", "")
    helper, model = Helper(), Model()
    model.layer = Layer()
    run = compile(lambda x: model(x))
    with contextlib.ExitStack() as undo, only_native_calls():
        for _ in range(4):
            torch.testing.assert_close(run(X), X * 2)
        given = {"Helper": Helper, "New": New, "Layer": Layer, "model": model, "undo": undo}
        CHANGES[name](types.SimpleNamespace(**given))
        torch.testing.assert_close(run(X), X * -2)


@pytest.mark.slow
@both_routes
def test_a_thawed_parameter_gets_its_gradient(compile):
    model = nn.Sequential(nn.Linear(3, 1)).requires_grad_(False)
    run = compile(model)
    with only_native_calls():
        run(X), run(X)
        model[0].weight.requires_grad_()
        run(X).backward()
    torch.testing.assert_close(model[0].weight.grad, X[None])


@both_routes
def test_forward_mode_runs_eagerly_and_leaves_native_code_in_place(compile):
    run = compile(lambda x: x * 2, fullgraph=True)
    for _ in range(2):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(X, X + 1))).tangent
        torch.testing.assert_close(tangent, (X + 1) * 2)
        with only_native_calls():
            torch.testing.assert_close(run(X), X * 2)
    stats = stoker.stats()
    assert stats.eager_calls == 2 and any("forward-mode" in str(g.reason) for g in stats.graphs)


def test_a_function_keeps_its_own_rule_for_tangents():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda x: x + 0)
        setup_context = staticmethod(lambda *_: None)
        jvp = staticmethod(lambda _, tangent: tangent * 5)

    run = native(lambda x: torch.func.jvp(lambda v: Steep.apply(v), (x * 2,), (X,)))
    torch.testing.assert_close(run(X), (X * 2, X * 5))
    assert stoker.stats().native_calls == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@both_routes
@torch.no_grad()
def test_an_encoder_drops_padding_where_eager_does(compile):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
    model.norm.bias.normal_()
    run, x = compile(model, fullgraph=True), torch.randn(2, 3, 8)
    for rows in ([[0, 0, 0], [0, 1, 1]], [[0, 1, 0], [0, 0, 1]], [[0, 0, 1], [1, 1, 1]]):
        padding = torch.tensor(rows).bool()
        with only_native_calls():
            torch.testing.assert_close(run(x, None, padding), model(x, None, padding))


@pytest.mark.parametrize("weight", [0.25, torch.tensor(0.25)], ids=["number", "tensor"])
def test_a_foreach_lerp_towards_its_own_list(weight):
    def chain(rows):
        torch._foreach_lerp_(rows[1:], rows[:-1], weight)
        return torch.stack(rows) * 2

    run = stoker.compile(chain, options={"policy": "sync", "verify": False})
    found = [f([torch.full((4,), 2.0**at) for at in range(3)]) for f in (run, chain)]
    torch.testing.assert_close(*found)
    # Newer versions of Dynamo leave a plain number to torch's own operator.
    is_compiled = versions.since(14) and isinstance(weight, float) and stoker.stats().native_calls
    assert is_compiled or "_foreach_lerp_" in repr(stoker.stats())
