"""A decoder's cache grows in place, and still behaves as eager's separate tensors do."""

import copy
import io
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import forget, generated_code, only_native_calls, resolvers
from torch import nn

import stoker
from stoker._torch import versions


class Layer(nn.Module):
    """Attention as people write it by hand, with four heads in two groups."""

    def __init__(self):
        super().__init__()
        self.mix, self.out = nn.Linear(64, 128), nn.Linear(64, 64)

    def forward(self, x, past, window):
        q, k, v = self.mix(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        k, v = (torch.cat(pair, 2) for pair in zip(past, (k, v)))
        scores = q @ k.repeat_interleave(2, 1).transpose(-2, -1) / 4
        places = torch.arange(k.shape[2])
        later = places > torch.arange(q.shape[2])[:, None] + past[0].shape[2]
        mixed = scores.masked_fill(later, -math.inf).softmax(-1) @ v.repeat_interleave(2, 1)
        kept = (k, v) if window is None else (k[:, :, -window:], v[:, :, -window:])
        return x + self.out(mixed.transpose(1, 2).flatten(2)), kept


class Decoder(nn.Module):
    def __init__(self, window=None):
        super().__init__()
        self.embed, self.layer, self.window = nn.Embedding(50, 64), Layer(), window

    def forward(self, tokens, past):
        return self.layer(self.embed(tokens), past, self.window)


@pytest.fixture(autouse=True)
def shared_traces(home, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path_factory.getbasetemp() / "decoders"))
    with torch.no_grad():
        yield


def token(number, batch=2):
    return (torch.arange(batch)[:, None] + number) % 50


def prefix(step, batch=2, length=5, steps=3):
    """A cache that the step has made, and so has room."""
    past = tuple(torch.randn(batch, 2, length, 16) for _ in "kv")
    for number in range(steps):
        past = step(token(number, batch), past)[1]
    return past


def compiled(model, **options):
    return stoker.compile(
        model, options={"policy": "sync", "strict": True, "verify": False} | options
    )


def two_continuations(step):
    past = prefix(step)
    first, second = step(token(7), past), step(token(8), past)
    yield past, first, second, step(token(9), first[1]), step(token(9), second[1])


def beams(step):
    past = prefix(step)
    for order in ([1, 1], [1, 0], [0, 1]):
        out, past = step(
            token(3), tuple(each.index_select(0, torch.tensor(order)) for each in past)
        )
        yield out, past


def cropped(step):
    past = prefix(step)
    yield step(token(7), tuple(each[:, :, :-2] for each in past)), past
    yield step(token(7, 1), tuple(each[1:] for each in prefix(step)))


def copied(step):
    past = prefix(step)
    torch.save(past, file := io.BytesIO())
    others = copy.deepcopy(past), torch.load(io.BytesIO(file.getvalue()))
    yield [step(token(7 + at), each) for at, each in enumerate((past, *others))], past, others


def a_write_to_the_old(step):
    old = prefix(step)
    view, new = old[1][:, :, 2], step(token(7), old)[1]
    old[0].mul_(2), view.zero_()
    yield old, new, step(token(8), new), step(token(8), old)


def a_write_to_the_new(step):
    old = prefix(step)
    new = step(token(7), old)[1]
    new[0].mul_(2), new[1].data[:, :, 0].zero_()
    yield old, new, step(token(8), new), step(token(8), old)


def writes_through_numpy(step):
    old = prefix(step)
    early = old[0].numpy()
    new = step(token(7), old)[1]
    early[:] = 1
    new[1].numpy()[:] = 2
    torch.from_dlpack(old[1])[0] = 3
    yield old, new, step(token(8), new)


def threads(step):
    past = prefix(step)

    @torch.no_grad()
    def continuation(number):
        own = past
        for _ in range(20):
            out, own = step(token(number), own)
        return out, own

    with ThreadPoolExecutor(4) as pool:
        yield list(pool.map(continuation, range(4))), past


def writers_and_readers_at_once(step):
    def use(keys, write):
        return keys.mul_(1).clone() if write else torch.from_numpy(keys.numpy()).clone()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            old = prefix(step, length=2000, steps=1)
            new = step(token(7), old)[1]
            yield list(pool.map(use, [new[0], new[0], old[0], old[0]], [0, 1, 0, 1]))


def resized(step):
    old = prefix(step)
    new = step(token(7), old)[1]
    yield new[0].resize_(2, 2, 500, 16).fill_(1), old, step(token(8), old)
    new[1].untyped_storage().resize_(0)
    yield old


def past_the_room(step):
    for batch, length in ((1, 1), (3, 60)):
        yield step(token(1, batch), prefix(step, batch, length, steps=80))


STORIES = [two_continuations, beams, cropped, copied, a_write_to_the_old, a_write_to_the_new]
STORIES += [writers_and_readers_at_once, resized]


@pytest.mark.parametrize("story", [*STORIES, writes_through_numpy, threads, past_the_room])
def test_a_cache_behaves_as_in_eager(story):
    def told(step):
        torch.manual_seed(1)
        return list(story(step))

    step = compiled(model := Decoder())
    with only_native_calls():
        torch.testing.assert_close(told(step), told(model))
    assert len(resolvers()) == 1 and len(resolvers()[0].variants.table.loaded) == 1


@pytest.mark.skipif(not versions.since(13), reason="older versions copy the cache")
def test_appending_seldom_copies_and_leaves_little_room(server):
    step = compiled(Decoder())
    past, moves = prefix(step, length=300), []
    for number in range(300):
        longer = step(token(number), past)[1]
        moves += [longer[0].shape[2]] * (longer[0].const_data_ptr() != past[0].const_data_ptr())
        # What is saved or copied has none of the room.
        assert longer[0].untyped_storage().nbytes() == longer[0].nbytes
        past = longer
    assert 4 <= len(moves) <= 6 and all(b <= a * 9 / 8 + 1 for a, b in itertools.pairwise(moves))
    [code] = generated_code(server)
    assert code.count("stoker::attend(") == 1 and "bmm" not in code


@pytest.mark.slow
def test_a_sliding_window_stays_bounded():
    model = Decoder(window=6)
    step = compiled(model)
    ours = theirs = prefix(model)
    for number in range(100):
        with only_native_calls():
            (actual, ours), (expected, theirs) = (
                step(token(number), ours),
                model(token(number), theirs),
            )
        torch.testing.assert_close((actual, ours), (expected, theirs))
        assert ours[0].untyped_storage().nbytes() <= ours[0].nbytes * 7


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"target": "iree"}, {"layout_optimization": False}])
def test_other_compilers_take_the_same_trace(options):
    model = Decoder()
    past = prefix(compiled(model))
    forget()
    with only_native_calls():
        torch.testing.assert_close(
            compiled(model, **options)(token(1), past), model(token(1), past)
        )
    assert stoker.stats().traces == 0


@pytest.mark.slow
def test_code_that_looks_at_strides_gets_eagers():
    class Strict(Decoder):
        def forward(self, tokens, past):
            assert past[0].is_contiguous()
            return super().forward(tokens, past)

    with only_native_calls():
        assert prefix(compiled(Strict()))[0].is_contiguous()
