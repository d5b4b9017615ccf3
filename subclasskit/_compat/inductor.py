"""Inductor as a code generator for one graph, without dynamo's guards or AOTAutograd's wrappers.

Importing inductor takes seconds, so each function imports what it needs.
"""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from .inductor_cpp import TABLE_SIZE, improved

Tensor = torch.Tensor
unsafe_view = torch.ops.aten._unsafe_view.default

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(.*?'''\)$", re.M | re.S)
_ASYNC_COMPILE = re.compile(r"^.*(AsyncCompile|async_compile).*\n", re.M)


def trace(
    fn: Callable[..., Any], like: Sequence[Tensor], *, decompose: bool = False
) -> GraphModule:
    """The operators that `fn` runs on tensors like these. It raises if they depend on values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    table = None
    if decompose:
        from torch._inductor.decomposition import select_decomp_table

        table = select_decomp_table()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in like
        ]
    graph = make_fx(lambda *args: fn(*args), table, tracing_mode="fake")(*fakes)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for at most `TABLE_SIZE` floats, and int32 indices that are all in range."""
    from torch._inductor.inductor_prims import force_stride_order

    positions = torch.arange(TABLE_SIZE, device=table.device).clamp(max=len(table) - 1)
    padded = table if len(table) == TABLE_SIZE else torch.ops.aten._unsafe_index(table, [positions])
    # This writes the table to memory, where inductor would compute an entry at each use.
    written = force_stride_order(padded.float(), (1,))
    return torch.ops.aten._unsafe_index(written, [index]).to(table.dtype)


def compile_lock() -> Any:
    """What `torch.compile` holds while it traces, as tracing changes state that threads share."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def in_torch_compile() -> bool:
    """Whether `torch.compile` is tracing, as opposed to export or a plain `make_fx`."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def cache_folder() -> Path | None:
    """Where inductor keeps its files, or None if the user has turned its caches off."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return None if torch.compiler.config.force_disable_caches else Path(cache_dir())


def write_atomic(path: Path, text: str) -> None:
    from torch._inductor.codecache import write_atomic

    write_atomic(str(path), text, make_dirs=True, encode_utf_8=True)


def generate(fn: Callable[..., Any], like: Sequence[Tensor], *, exact: bool) -> str:
    """Compiles `fn` to Python source for `load`. If `exact`, it rounds wherever eager does."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    options = {
        "emulate_precision_casts": exact,
        "cpp.enable_floating_point_contract_flag": "off" if exact else "fast",
        "cpp.dynamic_threads": True,
        # The caller has compared the layouts, and passes a row in whatever shape it has.
        "size_asserts": False,
        # A value that is stored between two loops has the size of the dense weight.
        **{f"realize_{what}_threshold": 1000 for what in ("reads", "acc_reads", "opcount")},
    }
    with config.patch(options):
        source = _lowered(trace(fn, like, decompose=True))
        if "TORCH_CHECK" in source:
            # An index that is out of range throws, which ends the process in a parallel region.
            with config.patch({"cpp.dynamic_threads": False, "cpp.threads": 1}):
                source = _lowered(trace(fn, like, decompose=True))
        source = _CPP_KERNEL.sub(lambda kernel: improved(kernel[0]), source)
        module = PyCodeCache.load(source)
    return _linked(source, vars(module))


def _lowered(graph: GraphModule) -> str:
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    view_to_reshape(graph)
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(fakes[0].fake_mode), DebugContext(), V.set_extern_kernel_nodes([]):
        lowering = GraphLowering(graph, example_inputs=fakes, is_inference=True)
        with V.set_graph_handler(lowering):
            lowering.run(*fakes)
            return lowering.codegen()[0].value


def _linked(source: str, built: dict[str, Any]) -> str:
    """`source` with the file of each C++ kernel in place of its code.

    To find that file itself, inductor would run the compiler for seconds in each process.
    """

    def by_file(kernel: re.Match[str]) -> str:
        extension = built[kernel[1]].__self__
        return f"{kernel[1]} = load_kernel({extension.__name__!r}, {extension.__file__!r})"

    source = _CPP_KERNEL.sub(by_file, source)
    if "= async_compile." not in source:
        source = _ASYNC_COMPILE.sub("", source)
    if "extern_kernels." not in source:
        source = source.replace("from torch._inductor.select_algorithm import extern_kernels", "")
    return source


def load(source: str) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The function that `generate` made. It empties the list of inputs that it is given."""
    import torch._inductor.inductor_prims  # noqa: F401

    scope: dict[str, Any] = {"__name__": __name__, "load_kernel": _load_kernel}
    exec(source, scope)
    return scope["call"]


def _load_kernel(name: str, path: str) -> Any:
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension.kernel


LOWERING_MODULE = "torch._inductor.lowering"


def register_lowering(op: Any, lower: Callable[..., Any]) -> None:
    """Has `torch.compile` build `op` with `lower`, or call its kernel if that returns None."""
    from torch._inductor import lowering

    kernel = lowering.fallback_handler(op, add_to_fallback_set=False)

    @lowering.register_lowering(op, type_promotion_kind=None)
    def _(*args: Any) -> Any:
        out = lower(*args)
        return kernel(*args) if out is None else out


def lowered(op: Any, *args: Any) -> Any:
    """Inside a lowering, the node for `op(*args)`."""
    from torch._inductor import lowering

    return lowering.lowerings[op](*args)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Inside a lowering, `a * b + c` in one instruction, which inductor never makes by itself."""
    from torch._inductor import inductor_prims

    return lowered(inductor_prims.fma, a, b, c)


def stored(node: Any) -> Any:
    """Inside a lowering, `node` in contiguous memory, and not computed again by each reader."""
    from torch._inductor import ir

    node.realize()
    dense = ir.ExternKernel.require_contiguous(node)
    return dense if isinstance(dense, ir.TensorBox) else ir.TensorBox(dense)
