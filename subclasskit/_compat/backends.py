"""What a `torch.compile` backend needs of AOTAutograd, inductor and dynamo's state."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from .tracing import _tracer

# Takes a graph of backward and a function that compiles it, and gives its boxed callable.
AroundBackward = Callable[[fx.GraphModule, Callable[[], Any]], Any]


def lookup_backend(compiler: Any) -> Any:
    """The backend of this name, or None if there is none."""
    import torch._dynamo

    try:
        return torch._dynamo.lookup_backend(compiler)
    except torch._dynamo.exc.InvalidBackend:
        return None


def compile_with_inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], around: AroundBackward, settings: dict[str, Any]
) -> Any:
    from torch._inductor import compile_fx

    def inner(graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        build = functools.partial(compile_fx.compile_fx_inner, graph, inputs, **options)
        return around(graph, build) if options.get("is_backward") else build()

    # This cache is keyed by dynamo's graph. Inductor's own is keyed by the traced operators.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx.compile_fx(graph, inputs, inner_compile=inner, config_patches=settings)


def inductor_settings(
    mode: str | None, options: dict[str, Any] | None, *, keep_casts: bool
) -> dict[str, Any]:
    """The configuration for these arguments of `torch.compile`.

    Without `keep_casts`, inductor may remove a cast to a narrower type and back.
    """
    from torch._inductor import config

    settings = dict(torch._TorchCompileInductorWrapper(mode, options, None).config)
    if keep_casts:
        settings["emulate_precision_casts"] = True
        if torch.__version__ < "2.13":
            # Its `pointless_convert` and its C++ generator ignore that setting.
            users = settings.get("joint_custom_pre_pass", config.joint_custom_pre_pass)
            settings["joint_custom_pre_pass"] = functools.partial(_hide_narrowing_casts, users)
    return settings


def _hide_narrowing_casts(first: Callable[[fx.Graph], None] | None, graph: fx.Graph) -> None:
    if first is not None:
        first(graph)
    cast = torch.ops.prims.convert_element_type.default
    for node in graph.find_nodes(op="call_function", target=cast):
        before, after = node.all_input_nodes[0].meta["val"].dtype, node.meta["val"].dtype
        floating = before.is_floating_point and after.is_floating_point
        if floating and torch.finfo(after).eps > torch.finfo(before).eps:
            node.target = _opaque_cast()


@functools.cache
def _opaque_cast() -> Any:
    def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.ops.prims.convert_element_type.default(x, dtype)

    torch.library.custom_op("subclasskit::opaque_cast", cast, mutates_args=()).register_fake(cast)
    return torch.ops.subclasskit.opaque_cast.default


def compile_with_aot_autograd(
    graph: fx.GraphModule, inputs: Sequence[Any], around: AroundBackward, compiler: Any
) -> Any:
    """Gives `compiler` the forward and the backward as graphs of operators."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def build(graph: fx.GraphModule, inputs: Any) -> Any:
        compiled = compiler(graph, inputs)
        return compiled if getattr(compiled, "_boxed_call", False) else make_boxed_func(compiled)

    return aot_autograd(
        fw_compiler=build,
        bw_compiler=lambda graph, inputs: around(graph, lambda: build(graph, inputs)),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(graph, inputs)


def boxed(fn: Any) -> Any:
    """Marks a function as taking its arguments in one list."""
    fn._boxed_call = True
    return fn


def keep_last_node_in_backward() -> None:
    """Otherwise the partitioner moves to the forward whatever does not depend on a gradient."""
    next(iter(reversed(_tracer().graph.nodes))).meta["partitioner_tag"] = "must_be_in_backward"


def is_functional_tensor(t: Any) -> bool:
    """Whether this is what AOTAutograd traces in the place of a plain tensor."""
    return isinstance(t, torch._subclasses.functional_tensor.FunctionalTensor)


def is_replaced_while_tracing(op: Any) -> bool:
    """Whether the Python dispatcher swaps `op` for others, above autograd and so above any mode."""
    # The table is filled when the decompositions are imported.
    import torch._decomp

    return torch._C.DispatchKey.Autograd in op.py_kernels


def reads_a_value(error: BaseException) -> bool:
    """Whether tracing failed because a fake tensor has no values."""
    fake = torch._subclasses.fake_tensor
    guard = torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode
    return isinstance(
        error, (fake.DataDependentOutputException, fake.DynamicOutputShapeException, guard)
    )


def writes_to_a_constant(error: AssertionError) -> bool:
    return "expected to have an entirely functional graph" in str(error)


def is_last_recompilation() -> bool:
    """Whether dynamo may run the function that it is compiling eagerly when a guard next fails."""
    compile_id: Any = torch._guards.CompileContext.current_compile_id()
    limit = torch._dynamo.config.recompile_limit
    return getattr(compile_id, "frame_compile_id", None) == limit - 1


def restarts_tracing(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def graph_break_reason(graph: fx.GraphModule) -> str | None:
    """Why dynamo ended this graph early or began it late, unless the user asked for that."""
    reasons: list[Any] = [getattr(graph, "compile_subgraph_reason", None)]
    # A backend is not called for a break that has no operator before it.
    if compiled_code() is not torch._guards.TracingContext.get().traced_code[0]:
        reasons += [one for one in torch._dynamo.graph_break_reasons if one is not reasons[0]][-1:]
    texts = [_first_line(one.reason) for one in reasons if one is not None and one.graph_break]
    return next((text for text in texts if "graph_break()" not in text), None)


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]


def call_after_each_compilation(callback: Callable[[Any], None]) -> None:
    """Does nothing if `callback` is registered already. `torch.compiler.reset` removes it."""
    if callback not in torch._dynamo.callback_handler.end_callbacks:
        torch._dynamo.on_compile_end(callback)


def abandoned_compilation() -> tuple[Any, str, str] | None:
    """In such a callback: the backend, the function and the reason, if dynamo gave up."""
    error = sys.exception()
    traced = getattr(error, "_torch_dynamo_tracer_output", None)
    output: Any = getattr(traced, "output_graph_for_cleanup", None)
    caught = (
        isinstance(error, torch._dynamo.exc.Unsupported) or torch._dynamo.config.suppress_errors
    )
    if output is None or not caught:
        return None
    return _backend_in(output.compiler_fn), output.co_fields["co_name"], _first_line(error)


def modules_called_at(node: fx.Node) -> list[nn.Module]:
    """The modules whose calls dynamo had traced into when it made `node`, outermost first."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    known: Any = translator.output.side_effects.id_to_variable
    keys = [key.partition("@")[0] for key in node.meta.get("nn_module_stack") or ()]
    return [known[int(key)].value for key in keys if key.isdigit() and int(key) in known]


def compiled_code() -> Any:
    """The code of the function that dynamo is compiling, or resuming after a graph break."""
    code = torch._guards.TracingContext.get().traced_code[0]
    resumed = torch._dynamo.resume_execution.ContinueExecutionCache.generated_code_metadata
    return resumed[code].code if code in resumed else code


def function_modes_of_trace() -> list[Any]:
    """The function modes under which dynamo is tracing. It takes them off the stack meanwhile."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return translator.output.torch_function_mode_stack


def is_compiled_module(module: nn.Module) -> bool:
    """Whether this is what `torch.compile` returns for a module."""
    home = sys.modules.get("torch._dynamo.eval_frame")
    return isinstance(module, getattr(home, "OptimizedModule", ()))


def in_compiled_module() -> bool:
    return torch._dynamo.eval_frame._is_in_optimized_module()


def modules_compiled_with(backend: object, compiled: Sequence[Any]) -> list[nn.Module]:
    """The original of each of these results of `torch.compile` that has this backend."""
    contexts = [(one._orig_mod, vars(one).get("dynamo_ctx")) for one in compiled]
    return [module for module, one in contexts if one and _backend_in(one.callback) is backend]


def _backend_in(compiler: Any) -> Any:
    """What the user gave to `torch.compile`, without dynamo's wrappers."""
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return getattr(compiler, "compiler_fn", compiler)


def without_python_decompositions(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` with composite operators running the C++ that they run in eager."""
    with torch._C._DisablePythonDispatcher():
        return fn(*args, **kwargs)
