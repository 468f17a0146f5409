"""torch's global switches, as a graph records them."""

import msgspec
import pytest
from support import graph_of, run_script

from stoker._errors import FormatError
from stoker._graph import codec
from stoker._torch import switches


def test_defaults_leave_the_encoding_as_it_was():
    assert switches.read("cpu") == switches.read("cuda") == {}
    assert b"switches" not in codec.pack(graph_of())


@pytest.mark.parametrize("given", [{"deterministic": "maybe"}, {"allow_anything": "on"}])
def test_an_unknown_switch_is_refused(given):
    with pytest.raises(FormatError, match="switch"):
        codec.decode(codec.pack(msgspec.structs.replace(graph_of(), switches=given)))


def test_what_is_applied_is_read_back():
    common = {"deterministic": "warn", "fill_memory": "off"}
    cpu = {**common, "matmul": "bf16", "conv": "tf32", "rnn": "bf16"}
    cuda = {**common, "cuda_matmul": "tf32", "fp16_reduction": "off", "bf16_reduction": "off"}
    graph = msgspec.structs.replace(graph_of(), switches=cpu | cuda)
    assert codec.decode(codec.pack(graph)) == graph
    read = run_script(f"""
        from stoker._torch import switches
        switches.apply({graph.switches})
        print(json.dumps([switches.read("cpu"), switches.read("cuda")]))
    """)
    assert read == [cpu, cuda]
