import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import stored_variant as add

from stoker._errors import CorruptError
from stoker._store import Store


@given(data=st.binary())
def test_what_is_stored_comes_back(home, data):
    variant = add(Store(home, 10**9), data)
    other = Store(home, 10**9)
    assert other.variants(variant.parts.key) == [variant]
    assert other.get(variant.blobs["library"]) == data


@pytest.mark.parametrize("damage", [b"", b"nativ", b"nativf"])
def test_a_damaged_blob_is_refused_and_becomes_a_miss(home, damage):
    store = Store(home, 10**9)
    variant = add(store, b"native")
    next(home.glob("store/blobs/*/*")).write_bytes(damage)
    with pytest.raises(CorruptError):
        store.get(variant.blobs["library"])
    assert store.variants(variant.parts.key) == []


def test_an_altered_record_is_a_miss(home):
    store = Store(home, 10**9)
    variant = add(store, b"native")
    record = next(home.glob("store/keys/*/*"))
    record.write_bytes(record.read_bytes().replace(b"4096", b"9096"))
    assert store.variants(variant.parts.key) == []


def test_the_cap_removes_the_least_recently_used(home):
    store = Store(home, 35_000)
    first, second, _ = (add(store, bytes([n]) * 10_000) for n in range(3))
    for path in home.glob("store/*/*/*"):
        os.utime(path, (1, 1 if path.name == second.blobs["library"] else 2))
    store.get(store.variants(first.parts.key)[0].blobs["library"])
    add(store, b"x" * 10_000)
    assert store.size() <= 35_000
    assert store.variants(first.parts.key) == [first]
    assert store.variants(second.parts.key) == []


def test_writers_at_once_leave_one_whole_copy(home):
    with ThreadPoolExecutor(8) as pool:
        [variant, *_] = pool.map(lambda _: add(Store(home, 10**9), b"n" * 10**6), range(16))
    assert Store(home, 10**9).get(variant.blobs["library"]) == b"n" * 10**6
    assert len(list(home.glob("store/*/*/*"))) == 2
