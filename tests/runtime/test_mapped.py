"""Frozen weights that are mapped from a checkpoint."""

import os
from contextlib import nullcontext

import pytest
import torch
from support import forget, only_native_calls, until
from torch import nn

import stoker
from stoker._native import frozen, mapped
from stoker._torch import versions


def network():
    return nn.Sequential(nn.Embedding(512, 512), nn.Linear(512, 512), nn.Linear(512, 512)).eval()


@pytest.fixture
def checkpoint(tmp_path):
    with open(path := tmp_path / "weights.pt", "wb") as file:
        torch.save(network().state_dict(), file)
        # Linux pages out only what is on the disk.
        file.flush(), os.fsync(file.fileno())
    return path


def loaded(path):
    (model := network()).load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


def resident(model):
    weights = [layer.weight for layer in model]
    return 1 - mapped.absent_bytes(weights) / sum(weight.nbytes for weight in weights)


def native_and_checked(model, x, **options):
    run = stoker.compile(model, options={"freeze": True, **options})
    for _ in range(2):
        run(x)
        assert stoker.wait(200)
    return run


@pytest.mark.parametrize("precision", ["full", "int8"])
@torch.no_grad()
def test_their_pages_go_and_stay_away(checkpoint, precision):
    model, x = loaded(checkpoint), torch.tensor([3, 3])
    expected, run = model(x), native_and_checked(model, x, precision=precision)
    with only_native_calls():
        for _ in range(300):
            actual = run(x)
    assert stoker.wait(60) and (actual - expected).norm() < 0.02 * expected.norm()
    assert resident(model[1:]) < 0.3
    assert torch.equal(model(x), expected) and resident(model[1:]) > 0.9


@torch.no_grad()
def test_writes_are_noticed_and_never_lost(checkpoint):
    model, x = loaded(checkpoint), torch.tensor([3, 9])
    view, stored = model[2].weight.detach().numpy(), checkpoint.read_bytes()
    model[0].weight[3] = 2
    run = native_and_checked(model, x)
    model[1].weight.data[5].mul_(3)
    torch.testing.assert_close(run(x), model(x))
    assert stoker.wait(60)
    with only_native_calls():
        torch.testing.assert_close(run(x), model(x))
    view[7] += 1
    # Older versions look at every weight before each call.
    with pytest.warns(Warning, match="torch's back") if versions.since(13) else nullcontext():
        until(lambda: torch.allclose(run(x), model(x), atol=1e-4), 10)
    assert (model[0].weight[3] == 2).all() and checkpoint.read_bytes() == stored


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.filterwarnings("ignore:.*behind torch's back")
@torch.no_grad()
def test_a_checkpoint_that_is_written_over_or_replaced(checkpoint, in_place):
    model, x = loaded(checkpoint), torch.tensor([3, 9])
    before, run = model(x), native_and_checked(model, x)
    in_place or checkpoint.unlink()
    with open(checkpoint, "r+b" if in_place else "wb") as file:
        torch.save(network().state_dict(), file)
    assert torch.equal(model(x), before) != in_place
    until(lambda: torch.allclose(run(x), model(x), atol=1e-4), 10)
    torch.testing.assert_close(native_and_checked(model, x)(x), model(x))


@torch.no_grad()
def test_a_large_model_that_has_its_code_is_never_paged_in(checkpoint, monkeypatch):
    x = torch.tensor([3, 9])
    native_and_checked(loaded(checkpoint), x)
    forget()
    monkeypatch.setattr(frozen, "_LARGE", 1 << 20)
    model = loaded(checkpoint)
    with only_native_calls():
        actual = stoker.compile(model, options={"freeze": True})(x)
    assert resident(model[2:]) < 0.3
    torch.testing.assert_close(actual, model(x))
