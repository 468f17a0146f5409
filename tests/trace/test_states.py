"""Models whose state changes between calls."""

import pytest
import torch
from support import only_native_calls
from torch import nn

import stoker
from stoker._torch.guards import reads
from stoker._tracing import tracer
from stoker._tracing.scheduler import MAX_CHILDREN

X = torch.randn(4, 128)
SHIFT = 0


class Switch(nn.Module):
    mode = 0

    def forward(self, x):
        return x * 2 if self.mode + SHIFT == 1 else x * 3


def test_each_state_that_was_called_is_native_after_wait(monkeypatch):
    net = Switch()
    run = stoker.compile(net)

    def call_each():
        for net.mode, shift in ((0, 0), (1, 0), (1, 1)):
            monkeypatch.setitem(globals(), "SHIFT", shift)
            torch.testing.assert_close(run(X), net(X))

    call_each()
    assert stoker.wait(200)
    with only_native_calls():
        call_each()


def test_wait_is_false_while_a_state_has_found_no_room():
    net = Switch()
    run, rounds = stoker.compile(net), []
    while not rounds or not rounds[-1]:
        for net.mode in range(MAX_CHILDREN + 1):
            run(X)
        rounds.append(stoker.wait(200))
        assert len(rounds) <= 2
    with only_native_calls():
        for net.mode in range(MAX_CHILDREN + 1):
            torch.testing.assert_close(run(X), net(X))


def test_a_state_that_no_trace_reads_does_not_keep_wait_false():
    net = Switch()
    run = stoker.compile(net)
    for net.request in range(3 * MAX_CHILDREN):
        run(X)
    assert stoker.wait(200) and stoker.stats().traces == 1
    with only_native_calls():
        torch.testing.assert_close(run(X), net(X))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_adapters_are_switched_merged_and_unmerged(freeze):
    import peft

    def config():
        return peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)

    base = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
    model = peft.get_peft_model(base, config(), "a")
    model.add_adapter("b", config())
    run = stoker.compile(model.eval(), options={"policy": "sync", "freeze": freeze})

    def traces_for(*changes):
        before = stoker.stats().traces
        for change in changes:
            change()
        with only_native_calls():
            torch.testing.assert_close(run(X), model(X))
        return stoker.stats().traces - before

    a, b = (lambda name=name: model.set_adapter(name) for name in "ab")
    assert [traces_for(a), traces_for(b), traces_for(a)] == [1, 1, 0]
    assert traces_for(model.merge_adapter) == 1
    traces_for(model.unmerge_adapter, b, model.merge_adapter)
    assert traces_for(model.unmerge_adapter) == 0


def test_going_back_to_a_state_whose_objects_are_made_anew():
    def enter(gain):
        class Adapter(nn.Module):
            forward = {2: lambda _, x: x * 2, 3: lambda _, x: x * 3}[gain]

        net[0] = Adapter()

    net = nn.Sequential(nn.Identity())
    run = stoker.compile(net, options={"policy": "sync"})
    for gain in (2, 3, 2, 3):
        enter(gain)
        with only_native_calls():
            torch.testing.assert_close(run(X), X * gain)
    assert stoker.stats().traces == 2


def test_a_fault_of_the_tracer_is_counted_and_named(monkeypatch, warnings_given, caplog):
    def broken(*_):
        raise ZeroDivisionError("in the tracer")

    caplog.set_level("INFO", "stoker")
    monkeypatch.setattr(tracer, "_trace", broken)
    run = stoker.compile(lambda x: x * 2, options={"policy": "sync"})
    with only_native_calls():
        torch.testing.assert_close(run(X), X * 2)
    assert stoker.stats().failures == 1 and "Traceback" in caplog.text
    assert "test_states.py" in stoker.stats().graphs[0].reason
    assert "ZeroDivisionError: in the tracer" in stoker.stats().graphs[0].reason


def test_what_is_not_known_to_be_the_same_everywhere_is_not_saved(monkeypatch, home):
    monkeypatch.setattr(reads, "_KNOWN", reads._KNOWN - {"Tensor"})
    with only_native_calls():
        stoker.compile(lambda x: x * 2, options={"policy": "sync"})(X)
    assert "not saved" in stoker.stats().graphs[0].reason and stoker.wait(0)
    assert not list(home.glob("traces/*/*"))
