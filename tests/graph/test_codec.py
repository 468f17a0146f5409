import math
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import graph_of

from stoker._errors import FormatError, TooLargeError
from stoker._graph import codec, expr, ops
from stoker._graph.expr import Apply, Sym
from stoker._graph.model import Block, Complex, Enum, Graph, Int, Node, Op, Ref, Tensor
from stoker._protocol import key, messages

sizes = st.recursive(
    st.integers(0, 2**40) | st.builds(Sym, st.integers(0, 1)),
    lambda inner: st.builds(Apply, st.sampled_from(["add", "mul", "max"]), st.tuples(inner, inner)),
    max_leaves=4,
)
literals = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.builds(Complex, st.floats(), st.floats()),
    st.builds(Enum, st.sampled_from(sorted(ops.ENUMS))),
    st.sampled_from(["tanh", "reflect", ""]),
)


@st.composite
def blocks(draw, inputs, depth=0):
    nodes = []
    for defined in range(inputs, inputs + draw(st.integers(1, 4))):
        atoms = literals | st.builds(Ref, st.integers(0, defined - 1))
        args = draw(st.lists(atoms | st.lists(atoms, max_size=3).map(tuple), max_size=3))
        op = draw(st.sampled_from(sorted(ops.tensor_ops())))
        if depth < 2 and draw(st.integers(0, 7)) == 7:
            op, args = "higher_order.cond", [*args, draw(blocks(1, depth + 1))]
        kwargs = draw(st.dictionaries(st.sampled_from(["dim", "alpha", "dtype"]), atoms))
        nodes.append(Node(op, tuple(args), kwargs))
    return Block(inputs, tuple(nodes), (Ref(inputs + len(nodes) - 1),))


@st.composite
def graphs(draw):
    shape = st.tuples(sizes, sizes)
    tensor = draw(st.builds(Tensor, st.sampled_from(sorted(ops.DTYPES)), shape, shape))
    inputs = (Int(Sym(0)), Int(Sym(1)), tensor)
    return Graph(codec.VERSION, "float32", (2, None), inputs, draw(blocks(3)), (None,))


def key_of(graph):
    return key.local_parts(codec.pack(graph), "inductor", {}).key


@given(graphs())
def test_a_graph_round_trips_to_the_same_bytes_and_key(graph):
    decoded = codec.decode(codec.pack(graph))
    assert codec.pack(decoded) == codec.pack(graph)
    assert key_of(decoded) == key_of(graph)


@given(graphs(), st.data())
def test_one_change_gives_a_new_key(graph, data):
    nodes, tensor = list(graph.body.nodes), graph.inputs[2]
    place = data.draw(st.integers(0, len(nodes) - 1))
    nodes[place] = replace(nodes[place], args=(*nodes[place].args, data.draw(literals)))
    tensors = [
        replace(tensor, role="weight"),
        replace(tensor, offset=0),
        replace(tensor, strides=(Apply("add", (tensor.strides[0], 1)), tensor.strides[1])),
        replace(tensor, dtype="bool" if tensor.dtype != "bool" else "int8"),
    ]
    changed = [
        replace(graph, body=replace(graph.body, nodes=tuple(nodes))),
        replace(graph, default_dtype="float64"),
        replace(graph, symbols=(0, None)),
        *(replace(graph, inputs=(*graph.inputs[:2], other)) for other in tensors),
    ]
    assert len({key_of(each) for each in [graph, *changed]}) == len(changed) + 1


def test_each_part_of_the_key_counts():
    parts = key.local_parts(b"graph", "inductor", {})
    others = {"options": {"a": 1}, "codegen": 0}
    names = parts.__struct_fields__
    keys = {replace(parts, **{name: others.get(name, "other")}).key for name in names}
    assert len(keys | {parts.key}) == len(names) + 1


def test_scalars_keep_their_type_and_bits():
    scalars = [0, False, 0.0, -0.0, 1, True, 1.0, 2**53 + 1, math.inf, math.nan, -math.nan]
    graphs = [graph_of(Node("aten.add.Tensor", (Ref(0), scalar))) for scalar in scalars]
    assert len({key_of(graph) for graph in graphs}) == len(scalars)
    for scalar, graph in zip(scalars, graphs):
        decoded = codec.decode(codec.pack(graph)).body.nodes[0].args[1]
        assert type(decoded) is type(scalar)
        assert struct.pack("d", decoded) == struct.pack("d", scalar)


def test_the_encoding_has_not_changed_by_accident():
    assert key.digest(codec.pack(graph_of()))[:16] == "a0e890abcc626b75"


@given(graphs(), st.data())
def test_damaged_bytes_are_refused_or_are_another_valid_graph(graph, data):
    damaged = bytearray(codec.pack(graph))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = codec.decode(bytes(damaged))
    except FormatError as error:
        assert str(error)
    else:
        assert codec.pack(decoded) == damaged


def nested_blocks(depth):
    block = Block(0, (), ())
    for _ in range(depth):
        block = Block(0, (Node("higher_order.cond", (block,)),), ())
    return Node("higher_order.cond", (block,))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (Node("aten.from_file.default", ("notes",)), "allow-list"),
        (Node("aten.save.default", ()), "allow-list"),
        (Node("aten._print.default", ("hello",)), "allow-list"),
        (Node("builtins.eval", ("1",)), "allow-list"),
        (Node("torch.load", ()), "allow-list"),
        (Node("aten.gelu.default", (Ref(0),), {"approximate": '"); f("'}), "may not take the text"),
        (Node("aten.sin.default", (Ref(0),), {"a=f(),b": 1}), "not a keyword"),
        (Node("aten.sin.default", (Ref(1),)), "before it is defined"),
        (Node("aten.sin.default", (Enum("load"),)), "not an allowed dtype"),
        (Node("aten.sin.default", (Op("aten.cos.default"),)), "may not take an operator"),
        (nested_blocks(40), "nested"),
    ],
)
def test_a_bad_node_is_refused_by_name(node, cause):
    with pytest.raises(FormatError, match=cause):
        codec.decode(codec.pack(graph_of(node)))


def test_limits_of_nodes_versions_and_form():
    many = [Node("aten.sin.default", (Ref(0),))] * codec.MAX_NODES
    with pytest.raises(TooLargeError, match="nodes"):
        codec.decode(codec.pack(graph_of(*many)))
    with pytest.raises(FormatError, match="version 99"):
        codec.decode(codec.pack(replace(graph_of(), version=99)))
    with pytest.raises(FormatError, match="canonical"):
        codec.decode(msgspec.msgpack.encode(graph_of(), order="sorted"))


def test_a_guard_that_cannot_be_evaluated_does_not_hold():
    assert expr.hold([Apply("eq", (Apply("floordiv", (7, Sym(0))), 3))], [2])
    assert not expr.hold([Apply("floordiv", (7, Sym(0)))], [0])
    assert not expr.hold([Apply("pow", (Sym(0), Sym(0)))], [10**9])


@given(st.binary(max_size=200))
def test_compression_round_trips_and_stops_at_its_limit(data):
    assert messages.decompress(messages.compress(data), len(data)) == data
    with pytest.raises(TooLargeError):
        messages.decompress(messages.compress(data + b"x"), len(data))
