"""No change to a model, its classes or torch goes unseen by the guards of a running trace."""

import dataclasses
import enum
import gc
import itertools
import types
import weakref

import pytest
import torch
from support import only_native_calls
from torch import nn

import stoker
from stoker._targets.inductor.libraries import Helpers
from stoker._torch.guards import conditions
from stoker._torch.guards.lines import Lines

GAIN = 2.0


def scaling(factor):
    return lambda x, more=1.0: x * factor * more * GAIN


@dataclasses.dataclass
class Limits:
    high: float = 9.0
    steps: list = dataclasses.field(default_factory=lambda steps=[1.0]: steps)


class Kind(enum.Enum):
    USUAL = 1


class Base(nn.Module):
    offset = 0.5


class Block(Base):
    scaled = staticmethod(scaling(1.5))

    def __init__(self):
        super().__init__()
        self.linear, self.shift, self.sizes = nn.Linear(4, 4), 0.25, [1.0]
        self.settings = types.SimpleNamespace(slope=0.5)

    def forward(self, x):
        mixed = self.linear(x) * self.settings.slope * self.sizes[0]
        mixed = mixed * Limits().high * Limits().steps[0] * getattr(Kind, "gain", abs(1))
        return (self.scaled(mixed) + self.shift + self.offset).tanh()


class Other(Block):
    def forward(self, x):
        return -x


class OtherBase(nn.Module):
    offset = -3.0


def in_a_hot_loop(block, _):
    # The interpreter writes attributes in another way once it has specialised the loop.
    for turn in range(200):
        (block if turn == 199 else Block.spare).shift = 7.0


def with_another_dict(block, _):
    block.__dict__ = {**vars(block), "shift": 7.0}


def swapping(block, _):
    torch.utils.swap_tensors(block.linear.weight, nn.Parameter(torch.randn(4, 4).t()))


CHANGES = {
    "attribute": lambda block, _: setattr(block, "shift", 7.0),
    "attribute in __dict__": lambda block, _: vars(block).update(shift=7.0),
    "attribute in a hot loop": in_a_hot_loop,
    "attribute that hides the class's": lambda block, _: setattr(block, "offset", 7.0),
    "__dict__": with_another_dict,
    "list": lambda block, _: block.sizes.insert(0, 7.0),
    "other object": lambda block, _: setattr(block.settings, "slope", 7.0),
    "hook": lambda block, _: block.linear.register_forward_hook(lambda *given: -given[2]),
    "module": lambda block, _: setattr(block, "linear", nn.Identity()),
    "bias": lambda block, _: setattr(block.linear, "bias", None),
    "strides": swapping,
    "forward": lambda block, _: setattr(block, "forward", torch.neg),
    "class": lambda block, _: setattr(block, "__class__", Other),
    "bases": lambda *_: setattr(Block, "__bases__", (OtherBase,)),
    "method": lambda _, patch: patch.setattr(Block, "forward", Other.forward),
    "code": lambda _, patch: patch.setattr(Block.forward, "__code__", Other.forward.__code__),
    "member of a base": lambda _, patch: patch.setattr(Base, "offset", 7.0),
    "default": lambda _, patch: patch.setattr(Block.scaled, "__defaults__", (7.0,)),
    "cell": lambda _, patch: patch.setattr(Block.scaled.__closure__[0], "cell_contents", 7.0),
    "default of a dataclass": lambda _, patch: patch.setattr(
        Limits.__init__, "__defaults__", (7.0, Limits.__init__.__defaults__[1])
    ),
    "attribute that was missing": lambda _, patch: patch.setattr(Kind, "gain", 7, raising=False),
    "global that hides a builtin": lambda _, patch: patch.setitem(globals(), "abs", float),
    "method of Tensor": lambda _, patch: patch.setattr(torch.Tensor, "tanh", torch.Tensor.sin),
    "operator of Tensor": lambda _, patch: patch.setattr(torch.Tensor, "__mul__", torch.add),
    "call of every module": lambda _, patch: patch.setattr(nn.Module, "__call__", lambda _, x: x),
    "hook for every module": lambda _, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda *given: -given[2]
    ),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 7.0),
}


@pytest.fixture
def watched(home, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path_factory.getbasetemp() / "watched"))
    monkeypatch.setattr(Block, "spare", Block(), raising=False)
    net, x = nn.Sequential(*(Block() for _ in range(8))), torch.randn(3, 4)
    with torch.no_grad():
        run = stoker.compile(net, options={"policy": "sync", "strict": True})
        with only_native_calls():
            for _ in range(5):
                torch.testing.assert_close(run(x), net(x))
        [guards] = run._stoker_call._stoker_router.table.traces[0]._guards
        yield net, run, x, guards


@pytest.mark.parametrize("natively", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(watched, change, natively, monkeypatch):
    net, _, x, guards = watched
    assert guards._holds(Helpers.run_guards, net, (x,), {})
    if not natively:
        monkeypatch.setattr(Helpers, "run_guards", None)
    assert guards.hold(net, (x,), {})
    try:
        CHANGES[change](net[4], monkeypatch)
        assert not any(guards.hold(net, (x,), {}) for _ in range(3))
    finally:
        monkeypatch.undo()
        Block.__bases__ = (Base,)


class Pair(tuple):
    pass


NEAR = [0, 1, True, False, None, 1.0, "1", "v0", (), (1, 2), (1, 2.0), (True, 2), [1, 2], (1,)]
NEAR += [Pair((1, 2)), {"v0": {}}, {"v0": [0]}, {}, Kind.USUAL, torch.ones(2)]
WHOLE = "INTS.issuperset(map(type, {0}))"
CONDITIONS = [
    *("type({0}) is K[0] or bind(0, type({0}))", "{0} is K[1] or bind(1, {0})"),
    *("{0} is True", "{0} is None", "len({0}) == 2", "not {0}['v0']", "'v0' not in {0}"),
    *("type({0}) is int and {0} == 1", "type({0}) is str and {0} == 'v0'"),
    "type({0}) is float and {0} == 1.0",
    f"type({{0}}) is tuple and {WHOLE} and {{0}} == C[0]",
    f"type({{0}}) is list and {WHOLE} and {{0}} == C[1]",
]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def test_each_native_step_does_what_its_line_does(watched):
    for form, value in itertools.product(CONDITIONS, NEAR):
        lines = Lines()
        holder = lines.assign(lines.assign("args[0]") + ".held")
        lines.require(form.format(lines.assign(f"{holder}['v1']")))
        scope = {**conditions.NAMESPACE, "C": [(1, 2), [1, 2]], "K": [tuple, Kind.USUAL]}
        exec(lines.code([]), scope := scope | {"bind": lambda *_: False})
        call = None, [types.SimpleNamespace(held={"v1": value})], {}
        # No line is left to Python.
        assert scope["holds"](lambda *_: True, *call)
        failure = outcome(scope["failure"], *call)
        expected = failure if isinstance(failure, type) else not failure
        assert outcome(scope["holds"], Helpers.run_guards, *call) == expected, (form, value)


def test_a_change_of_precision_is_noticed(watched):
    net, _, x, guards = watched
    before, torch.backends.mkldnn.matmul.fp32_precision = (
        torch.backends.mkldnn.matmul.fp32_precision,
        "bf16",
    )
    try:
        assert not guards.hold(net, (x,), {})
        for full in ("ieee", "none"):
            torch.backends.mkldnn.matmul.fp32_precision = full
            assert guards.hold(net, (x,), {})
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def test_a_module_that_is_replaced_is_freed(watched):
    net, run, x, _ = watched
    weight = weakref.ref(net[1].linear.weight)
    gc.disable()
    try:
        net[1] = Block()
        assert weight() is None
    finally:
        gc.enable()
    with only_native_calls():
        torch.testing.assert_close(run(x), net(x))
