"""Whatever is done to a model between its calls, it answers as its eager twin does."""

import pytest

import stoker
from fuzzing import twins


@pytest.mark.parametrize("seed", [0, 1])
def test_a_model_that_is_changed_at_random(seed, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path_factory.getbasetemp() / "twins"))
    twins.Twins(seed, traced=["a float in a closure"]).run(1500)
    assert stoker.stats().native_calls > 200 and not stoker.stats().failures
