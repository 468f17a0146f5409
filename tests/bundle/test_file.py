import os
import re
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_script

import stoker
from stoker._bundle import file, storages
from stoker._bundle.manifest import View

SAMPLE = Path(__file__).with_name("samples") / "v1.stoker"
DTYPES = [getattr(torch, name) for name in file.DTYPES if name not in ("bool", "complex32")]


def refusal(path, data):
    path.write_bytes(data)
    with pytest.raises(stoker.StokerError) as error:
        stoker.load(path)
    assert not stoker.stats().graphs, "code was loaded"
    return str(error.value)


def test_damage_is_named_before_any_code_is_loaded(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "bundle"
    for data, says in (
        (b"", "not a stoker bundle"),
        (b"PK\3\4" * 10, "not a stoker bundle"),
        (safetensors.torch.save({"a": torch.ones(1)}), "safetensors file, but not"),
        (whole[:100], "truncated"),
        (whole[:-1], "truncated"),
        (whole + b"\0", "oversized"),
        (b"\xff" * 8 + whole[8:], "oversized"),
        (whole[:-20] + b"?" + whole[-19:], "altered"),
        (whole.replace(b'version\\":1', b'version\\":2'), "version 2.*upgrade stoker"),
    ):
        assert re.search(says, refusal(path, data))
    os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path, tmp_path / "pipe", tmp_path / "missing"):
        with pytest.raises(stoker.StokerError, match=other.name):
            stoker.load(other)


@given(st.integers(0, 4000) | st.integers(0, 10**6), st.integers(1, 255))
def test_any_altered_byte_is_refused(tmp_path, place, change):
    data = bytearray(SAMPLE.read_bytes())
    data[place % len(data)] ^= change
    assert "bundle" in refusal(tmp_path / "bundle", data)


def test_a_sound_file_with_a_wrong_manifest_is_refused(tmp_path):
    good = file.read(SAMPLE)
    for manifest, views, says in (
        ({}, {"row": View("weight", "float32", 4, (3,), (1,))}, "outside its storage"),
        ({"weights": ()}, {}, "does not fit the graph"),
        ({"state": ("gone",)}, {}, "lacks 'gone'"),
    ):
        changed = msgspec.structs.replace(good.manifest, **manifest)
        file.write(tmp_path / "a", file.Contents(changed, good.views | views, good.entries))
        assert says in refusal(tmp_path / "b", (tmp_path / "a").read_bytes())


@st.composite
def views_of_storages(draw):
    wholes = [torch.randint(256, (16 * draw(st.integers(0, 9)),), dtype=torch.uint8) for _ in "ab"]
    tensors = {}
    for name in draw(st.sets(st.text(min_size=1, max_size=4), max_size=6)):
        flat = draw(st.sampled_from(wholes)).view(draw(st.sampled_from(DTYPES)))
        part = flat[draw(st.integers(0, 3)) :: draw(st.integers(1, 3))]
        tensors[name] = part.expand(draw(st.integers(0, 2)), -1).t()
    return tensors


@given(views_of_storages())
def test_any_views_come_back_with_their_bytes_and_their_sharing(tmp_path, tensors):
    def facts(tensors):
        cells = [tensor.untyped_storage() for tensor in tensors]
        first = [[cell._cdata for cell in cells].index(cell._cdata) for cell in cells]
        layouts = [(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in tensors]
        return [first, layouts, [bytes(cell) for cell in cells]]

    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    manifest = file.read(SAMPLE).manifest
    file.write(tmp_path / "file", file.Contents(manifest, *storages.to_views(tensors.items())))
    contents = file.read(tmp_path / "file")
    loaded = storages.from_views(contents.views, contents.entries)
    assert facts([loaded[name] for name in tensors]) == facts(list(tensors.values()))
    assert all(tensor.untyped_storage().data_ptr() % 64 == 0 for tensor in loaded.values())
    assert safetensors.torch.load_file(tmp_path / "file").keys() >= contents.entries.keys()


def test_tensors_made_and_freed_during_a_save_are_not_taken_for_one_another():
    def temporaries():
        return ((str(n), torch.full((64,), n + 1j).conj()) for n in range(50))

    # The trap is real: left to be freed, these come to have the same addresses.
    assert len({t.resolve_conj().untyped_storage()._cdata for _, t in temporaries()}) < 50
    views, entries = storages.to_views(temporaries())
    torch.testing.assert_close(storages.from_views(views, entries), dict(temporaries()))
    assert len(entries) == 50


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "folder/bundle"
    path.parent.mkdir()
    path.write_bytes(b"old")
    script = f"""
        import resource, stoker
        bundle = stoker.load({str(SAMPLE)!r}, options={{"policy": "off"}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            bundle.save({str(path)!r})
        except stoker.StokerError as error:
            print(json.dumps(str(error)))
    """
    assert "cannot be written: File too large" in run_script(script)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_the_reader_needs_no_torch():
    script = f"""
        import pathlib, sys
        sys.modules["torch"] = None
        from stoker._bundle import file, rules
        print(json.dumps(list(file.read(pathlib.Path({str(SAMPLE)!r})).manifest.state)))
    """
    assert run_script(script) == ["weight", "row"]
