"""Tracing one call, in a forked child whose side effects are thrown away."""

import builtins
import collections
import contextlib
import dis
import enum
import io
import itertools
import marshal
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame, exc, pgo, utils
from torch._dynamo.eval_frame import set_enable_dynamic
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import CompileContext, TracingContext, compile_context
from torch.fx.experimental import _config as shapes_config
from torch.utils._python_dispatch import _disable_current_modes

from stoker._capture import dynamo, recurrent
from stoker._errors import UnsupportedError, describe
from stoker._fx.encode import addresses_storage, encode
from stoker._graph import codec, model, ops
from stoker._runtime import overlap
from stoker._runtime.checks import examples
from stoker._runtime.dispatch import symbol_reader
from stoker._trace import conditions, frame, identity
from stoker._trace.record import Envelope, Global, Record, Traced, library_versions, source_digests
from stoker._trace.tracer import assumptions, guard_source
from stoker._trace.tracer.lookups import Lookups
from stoker._trace.tracer.reads import Reads

_CONFIG = {
    # By default, a hook that is added after tracing goes unnoticed.
    "skip_nnmodule_hook_guards": False,
    # This would make the bytecode import Dynamo.
    "record_runtime_overhead": False,
    "enable_cpp_symbolic_shape_guards": False,
    "use_lamba_guard_for_object_aliasing": False,
}
_LIBRARIES = ("torch", "_operator", "operator", "math", "builtins", "einops")


def trace(
    call: tuple[Any, tuple[Any, ...], dict[str, Any]],
    tensors: list[torch.Tensor],
    varying: frozenset[int],
    history: bytes | None,
    dynamic: bool | None,
) -> Traced:
    """`varying` numbers the dimensions of `tensors`. Raises UnsupportedError where Dynamo has to
    run in the caller's process."""
    traced, has_sequences = _trace(call, tensors, varying, history, dynamic)
    if has_sequences and dynamic is not False:
        # Batch and time always vary, down to 1, so one trace is made for all of their sizes. A
        # model that treats a size of 1 apart refuses that, and keeps the first trace.
        everything = frozenset(range(sum(tensor.dim() for tensor in tensors)))
        with contextlib.suppress(UnsupportedError, RuntimeError), dynamo.size_oblivious(True):
            return _trace(call, tensors, everything, history, dynamic)[0]
    return traced


def _trace(
    call: tuple[Any, tuple[Any, ...], dict[str, Any]],
    tensors: list[torch.Tensor],
    varying: frozenset[int],
    history: bytes | None,
    dynamic: bool | None,
) -> tuple[Traced, bool]:
    memory = pickle.loads(history) if history else pgo.CodeState()
    pgo._CODE_STATE = collections.defaultdict(lambda: memory)
    if dynamic is None:
        dims = [(tensor, dim) for tensor in tensors for dim in range(tensor.dim())]
        for tensor, dim in (dims[place] for place in varying):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    shapes_config.use_duck_shape = False
    reads, lookups, recording = Reads(), Lookups(), guard_source.Recording()
    backend = _Backend(reads)
    with (
        torch._dynamo.config.patch(_CONFIG),
        contextlib.nullcontext() if dynamic is None else set_enable_dynamic(dynamic),
        recurrent.in_dynamo(),
        utils.get_metrics_context(),
        utils.dynamo_timed("stoker"),
        torch_function_mode_stack_state_mgr,
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        lookups.watching(),
    ):
        with reads.watching():
            output = _run_dynamo(call, backend)
        with recording.active():
            output.build_guards(frame.call.__code__, strict_error=True)
    if not backend.fields:
        raise UnsupportedError("it has no tensor operations of its own")
    entered = set(output.graph_capture_output().traced_code)
    writer = guard_source.Writer(recording, entered, lookups)
    writer.write(backend.conditions)
    numbers = [value for value in output.bytecode.co_consts if identity.is_literal(value)]
    reads.note_output("\n".join([repr(numbers), *writer.lines]))
    scope = {**conditions.NAMESPACE, "G": vars(frame), "C": writer.constants, "K": writer.objects}
    scope["L"] = dict(zip(("function", "args", "kwargs"), call))
    assumed = assumptions.Locator(writer, reads, lambda text: eval(text, scope)).written()
    names = writer.globals | _globals_read(output.bytecode)
    found = {name: _global(name, output.bytecode) for name in sorted(names) if name in vars(frame)}
    record = Record(
        guards=marshal.dumps(writer.code(assumed)),
        assumptions=[expected for _, expected, always in assumed if not always],
        constants=writer.constants,
        fingerprints=writer.fingerprints,
        bytecode=marshal.dumps(output.bytecode.replace(co_consts=())),
        bytecode_constants=tuple(map(_checked_constant, output.bytecode.co_consts)),
        globals=found,
        history=pickle.dumps(memory),
        **backend.fields,
    )
    pickler = _Pickler(buffer := io.BytesIO(), record.literals)
    try:
        pickler.dump(record)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedError(f"a guarded value cannot be saved: {describe(error)}") from None
    named = {name for kind, name in found.values() if kind == "module"}
    sources = source_digests(_modules_of(entered))
    needed = writer.modules | pickler.modules | named | sources.keys()
    modules = sorted(name for name in needed if name.partition(".")[0] != "stoker")
    envelope = Envelope(modules, library_versions(modules), sources, buffer.getvalue())
    return Traced(envelope, reads.local, example=backend.example), backend.has_sequences


def _modules_of(entered: set[types.CodeType]) -> list[str]:
    """Versions stand for the sources of Python, torch and stoker."""
    files = {code.co_filename for code in entered}
    modules = [m for m in sys.modules.copy().values() if isinstance(m, types.ModuleType)]
    found = (m for m in modules if vars(m).get("__file__") in files and identity.importable(m))
    names = {module.__name__ for module in found if not identity.is_fixed(module)}
    return sorted(name for name in names if name.partition(".")[0] != "stoker")


def _run_dynamo(call: tuple[Any, ...], backend: "_Backend") -> Any:
    try:
        return convert_frame.compile_frame(
            frame.call.__code__,
            vars(frame),
            dict(zip(("function", "args", "kwargs"), call)),
            vars(builtins),
            (),  # type: ignore[arg-type]
            compiler_fn=backend,
            one_graph=True,
            restart_reasons=set(),
        )
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    except (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"it has a graph break ({cause})") from None


class _Backend:
    """Runs AOTAutograd, and keeps as data the little that its wrapper does for inference."""

    __name__ = "stoker"

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.example: list[Any] | None = None
        self.fields: dict[str, Any] = {}
        self.conditions: list[str] = []
        self.has_sequences = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _check_everything_is_guarded(module)
        assumptions.assume_unpatched(module, self.reads)
        self.reads.assume("switches('cpu')", what="torch's global settings")
        self.reads.note_output("".join(getattr(part, "code", "") for part in module.modules()))
        if dynamo.enters_autocast(module):
            self.conditions = [
                f"torch.get_autocast_dtype({device!r}) == {torch.get_autocast_dtype(device)}"
                for device in ("cpu", "cuda")
            ]

        def training(*_: object) -> Any:
            raise UnsupportedError("it computes gradients; for inference, use torch.no_grad()")

        given = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
        sources = [arg.source.name if arg and arg.source else "" for arg in given]

        def inference(graph: fx.GraphModule, _: object) -> Any:
            self._keep(graph, inputs)
            self.fields["weights"] = {place: sources[place] for place in dynamo.weight_places()}
            return module.forward

        dynamo.run_aot(module, inputs, training, inference=inference)
        return module.forward

    def _keep(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        facts: Any = TracingContext.get().fw_metadata
        graph, literals = encode(module, frozenset(dynamo.weight_places()))
        self.has_sequences = any(node.op in ops.OWN for node in graph.body.nodes)
        written = set(model.mutated_inputs(graph))
        tensors = [place for place, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        views = {
            o.base_idx for o in facts.output_info if o.output_type == OutputType.alias_of_input
        }
        lazy_bits = any(node.op in _LAZY_VIEWS for node in graph.body.nodes)
        for refused, reason in (
            (
                not all(overlap.is_plain(inputs[place]) for place in tensors),
                "takes tensor subclasses",
            ),
            (dynamo.is_mistraced(module), dynamo.MISTRACED.removeprefix("it ")),
            (facts.tokens, "has operators with side effects"),
            (len(graph.inputs) - len(literals) != len(inputs), "writes to inputs that overlap"),
            (facts.mutated_inp_runtime_indices, "changes an input's shape or gradient"),
            (facts.grad_enabled_mutation is not None, "changes the grad mode"),
            (
                views & written or (views and lazy_bits),
                "returns a view of an input that it changes",
            ),
            (len(graph.outputs) != len(facts.output_info), "returns tensor subclasses"),
        ):
            if refused:
                raise UnsupportedError(f"it {reason}")
        assumed = (tensors, written, addresses_storage(module))
        signature = overlap.signature_reader(*assumed)
        values = [v.node.hint if isinstance(v, torch.SymInt) else v for v in inputs]
        if examples.runs_unnoticed(graph):
            with _disable_current_modes():
                self.example = examples.detached(graph, [*values, *literals])
        self.fields = {
            "graph": codec.pack(graph),
            "literals": literals,
            "symbols": symbol_reader(graph)(values),
            "returned_inputs": {
                place: out.base_idx
                for place, out in enumerate(facts.output_info)
                if out.output_type == OutputType.is_input
            },
            "overlap": (*assumed, signature and signature(inputs)),
        }


_LAZY_VIEWS = ("aten._conj.default", "aten._neg_view.default")


def _check_everything_is_guarded(module: fx.GraphModule) -> None:
    """Python that only AOTAutograd runs could be edited without any guard noticing."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule) or [*part.parameters(), *part.buffers()]:
            raise UnsupportedError("its graph holds a module or a tensor by value")
        for node in part.graph.nodes:
            target = getattr(node.target, "default", node.target)
            if node.op == "get_attr" and torch.is_tensor(getattr(part, node.target, None)):
                raise UnsupportedError("its graph holds a tensor by value")
            if isinstance(target, torch._ops.OpOverload):
                composite = torch._C.DispatchKey.CompositeImplicitAutograd
                unseen = target.namespace != "aten" and target.has_kernel_for_dispatch_key(
                    composite
                )
            else:
                package = str(getattr(target, "__module__", "")).partition(".")[0]
                unseen = isinstance(target, types.FunctionType) and package not in _LIBRARIES
            if unseen:
                raise UnsupportedError(f"Dynamo does not guard the code of {node.target}")


def _checked_constant(value: Any) -> Any:
    """Dynamo puts any object among a code's constants. A copy will do for few of them."""
    if not isinstance(value, torch.Size | slice | range):
        identity.fingerprint(value)
    if identity.is_plain_instance(value) and not isinstance(value, enum.Enum):
        raise UnsupportedError("its result holds an object that is known only by its address")
    return value


def _globals_read(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def _global(name: str, code: types.CodeType) -> Global:
    value = vars(frame)[name]
    if value is utils:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        used = {after.argval for step, after in itertools.pairwise(steps) if step.argval == name}
        if used <= vars(frame.DynamoUtils).keys():
            return "value", frame.DynamoUtils
    if name.startswith("__compiled_fn"):
        return "graph", None
    if value is vars(builtins):
        return "builtins", None
    if type(value) is dict and value.get("__name__", "").startswith("namedtuple_"):
        # The globals of a named tuple's constructor, which belong to no module and never change.
        return "value", value
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return "module", value.__name__
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return "value", value
    raise UnsupportedError(f"it needs a {type(value).__name__} that has no importable name")


class _Pickler(pickle.Pickler):
    """Notes the modules that unpickling will need, and lets no tensor in but the literals."""

    def __init__(self, file: io.BytesIO, literals: list[Any]) -> None:
        super().__init__(file)
        self.literals = {id(tensor) for tensor in literals}
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in self.literals:
            raise UnsupportedError("a guard holds a tensor by value")
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType):
            self.modules.add(value.__module__)
        return NotImplemented
