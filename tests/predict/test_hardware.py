"""Names, datasheets, profiles and calibration."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import cli

import stoker
from stoker._hardware import catalogue, device
from stoker._predict import fitting, kernels, models

SAMPLE = Path(__file__).with_name("samples") / "v1.json"
SHEET = 'name = "Mine"\nmemory = "24GB"\nbandwidth_gb_per_s = 1008\nfloat32_tflops = 82.6\n'
X = torch.empty(2048, 2048, device="meta")


def product(hardware, compiled=False):
    return stoker.predict(torch.mm, (X, X), hardware=hardware, compiled=compiled)


def test_names_are_forgiving_and_an_unknown_one_lists_the_choices():
    spelled = ("a10g", " A100 80gb", "a100_80GB", "NVIDIA l4", "h-100")
    assert [product(name).hardware for name in spelled] == [
        "A10G",
        *["A100-80GB"] * 2,
        "L4",
        "H100",
    ]
    for name in ("A100-40GB", "", "L40"):
        with pytest.raises(stoker.StokerError, match="A10G, A100-80GB, L4, H100"):
            product(name)


def test_without_a_profile_it_says_how_to_get_one():
    with pytest.raises(stoker.StokerError, match="run `stoker calibrate"):
        product(None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("bandwidth_gb_per_s", "bandwidth_gbps"), "did you mean bandwidth_gb_per_s"),
        (("1008", "-1"), "bandwidth_gb_per_s"),
        (("1008", "nan"), "bandwidth_gb_per_s"),
        (('"24GB"', '"24"'), "give its unit"),
        (('memory = "24GB"', ""), "missing required field `memory`"),
        (("82.6", "82,6"), "line 4"),
    ],
)
def test_a_bad_datasheet_is_refused_with_the_cause(tmp_path, change, cause):
    (tmp_path / "mine.toml").write_text(SHEET.replace(*change))
    with pytest.raises(stoker.StokerError, match=cause):
        product(tmp_path / "mine.toml")


def test_a_datasheet_sets_the_pace(tmp_path):
    (tmp_path / "mine.toml").write_text(SHEET, "utf-8-sig", newline="\r\n")
    found = product(tmp_path / "mine.toml")
    assert 1 < found.device_seconds / (2 * 2048**3 / 82.6e12) < 2 and found.extrapolated == 1


@given(data=st.data(), text=st.sampled_from([SHEET, SAMPLE.read_text()]))
def test_an_altered_file_gives_a_device_or_an_error(tmp_path, home, data, text):
    start = data.draw(st.integers(0, min(len(text), 600)))
    new = data.draw(st.text('0123456789e-."=[]{}:,\n', max_size=4))
    (tmp_path / "x.toml").write_text(
        text[:start] + new + text[start + data.draw(st.integers(0, 4)) :]
    )
    try:
        found = catalogue.find(tmp_path / "x.toml", home)
    except stoker.StokerError as error:
        assert "x.toml" in str(error)
    else:
        assert device.decode(device.encode(found)) == found


def test_the_first_profile_format_opens_by_path_and_by_name(home):
    (home / "profiles").mkdir(parents=True)
    (home / "profiles/build-box.json").write_bytes(SAMPLE.read_bytes())
    found = product("Build Box")
    assert found == product(SAMPLE) and not found.extrapolated
    assert found.device_seconds == pytest.approx(0.0684, rel=0.05)
    (home / "profiles/build-box.json").write_text('{"version": 2}')
    with pytest.raises(stoker.StokerError, match="format version 2"):
        product("build-box")


def test_a_fit_finds_the_curve_behind_the_times():
    gpu, truth = catalogue.datasheets()["L4"], device.Curve(fixed=5e-6, compute=0.4, rows=30)
    samples = []
    for m, n in ((2**a, 2**b) for a in range(1, 14, 2) for b in range(6, 14, 2)):
        args = torch.empty(m, 1024, device="meta"), torch.empty(1024, n, device="meta")
        [kernel] = kernels.plan(models.trace(torch.mm, args, {}, gpu), True, False).kernels
        sample = fitting.Sample("", kernel, 0, gpu, math.nan)
        samples.append(sample._replace(seconds=fitting.seconds(sample, truth)))
    found = fitting.fit(samples[::2], replace(truth, fixed=2e-6, compute=0.9, rows=4), 1)
    times = [fitting.seconds(sample, found) for sample in samples]
    assert times == pytest.approx([sample.seconds for sample in samples], rel=0.05)


def test_calibrate_refuses_at_once_what_cannot_work(tmp_path):
    (tmp_path / "file").touch()
    assert "the choices are cpu" in cli("calibrate", "--device", "tpu").stderr
    assert "cannot be written" in cli("calibrate", "--output", tmp_path / "file/x.json").stderr


@pytest.mark.slow
def test_calibrate_gives_this_machine_a_profile():
    done = cli("calibrate", "--seconds", "1", "--threads", torch.get_num_threads(), "--json")
    assert done.returncode == 0 and "100%" in done.stderr, done.stderr
    for compiled in (False, True):
        found = product(None, compiled)
        assert found == product(json.loads(done.stdout)["profile"], compiled)
        assert found.extrapolated == 0 and found.low < found.seconds < found.high
