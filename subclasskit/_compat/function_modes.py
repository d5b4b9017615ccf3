"""The stack of `TorchFunctionMode`s, and what dynamo does with it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .binding import bind
from .dispatcher import _without_its_override_check

_len_function_stack = bind(lambda: torch._C._len_torch_function_stack)
_push_function_mode = bind(lambda: torch._C._push_on_torch_function_stack)
_pop_function_mode = bind(lambda: torch._C._pop_torch_function_stack)
_function_stack_at = bind(lambda: torch._C._get_function_stack_at)

# Where torch defines its built-in functions, whichever public module then names them.
BUILTIN_NAMESPACES = bind(
    lambda: (torch, *(getattr(torch._C, name) for name in ("_nn", "_linalg", "_special")))
)


def function_modes() -> list[Any]:
    """This thread's function modes, outermost first."""
    length = _len_function_stack()
    return [_function_stack_at(depth) for depth in range(length)] if length else []


def set_function_modes(stack: Sequence[Any]) -> None:
    """Under dynamo, the caller has to put the stack back before it returns."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_set_traced_stack)
        return
    for _ in range(_len_function_stack()):
        _pop_function_mode()
    for mode in stack:
        _push_function_mode(mode)


def _set_traced_stack(context: Any) -> None:
    # A push would count as a side effect, which the body of a higher-order operator may not have.
    translator = _translator(context)
    stack = translator.symbolic_torch_function_state.mode_stack
    stack.clear()
    stack.extend(translator.symbolic_locals["stack"].items)


def run_body(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs a Python function of torch, so that the modes get the calls in it and not itself."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_inline_function)
        return function(*args, **kwargs)
    if redispatch := getattr(torch.overrides, "redispatch_function", None):
        return redispatch(function, (), args, kwargs)
    if body := _without_its_override_check(function):
        return body(*args, **kwargs)
    # Its check is in a function that it calls, and would send the call back for ever.
    stack = function_modes()
    try:
        set_function_modes(())
        return function(*args, **kwargs)
    finally:
        set_function_modes(stack)


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _inline_function(context: Any) -> None:
    """Has dynamo trace the body of the local `function`, which it would put in the graph whole."""
    translator, kinds = _translator(context), torch._dynamo.variables
    function = translator.symbolic_locals["function"].realize()
    if isinstance(function, kinds.TorchHigherOrderOperatorVariable):
        inlined: Any = kinds.LambdaVariable(
            lambda *args, **kwargs: function._call_function(translator, list(args), kwargs)
        )
    else:
        inlined = kinds.UserFunctionVariable(function.as_python_constant())
    translator.symbolic_locals["function"] = inlined


def around_this_graph(around: Callable[..., Any]) -> None:
    """While dynamo traces: the graph's callable is to be `around(graph, modes, compile)`."""
    from torch._dynamo.comptime import comptime

    comptime(_wrap_compiler)


def _wrap_compiler(context: Any) -> None:
    output = _translator(context).output
    around = _translator(context).symbolic_locals["around"].get_function()
    compiler = output.compiler_fn
    if getattr(compiler, "around", None) is not around:

        def wrapped(graph: Any, inputs: Any, **options: Any) -> Any:
            modes = output.torch_function_mode_stack
            return around(graph, modes, lambda: compiler(graph, inputs, **options))

        wrapped.around = around  # type: ignore[attr-defined]
        output.compiler_fn = wrapped


def untraced(fn: Callable[..., Any], *args: Any) -> Any:
    """While dynamo traces: the constant that `fn` gives for the real arguments. It adds no guard.

    Unlike `assume_constant_result`, this leaves no name in the user's globals.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call_untraced)
    return args


def _call_untraced(context: Any) -> None:
    variables = _translator(context).symbolic_locals
    given = [variable.realize() for variable in variables["args"].items]
    real = [getattr(one, "value", None) or one.as_python_constant() for one in given]
    result = variables["fn"].get_function()(*real)
    variables["args"] = torch._dynamo.variables.ConstantVariable.create(result)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def dynamo_shows_to_modes(function: Any) -> bool:
    """Whether dynamo, like eager torch, gives a call of this public function to function modes."""
    from torch._dynamo import trace_rules, variables

    inlined = trace_rules.lookup(function) is not variables.TorchInGraphFunctionVariable
    if inlined and inspect.isfunction(function):
        return function.__module__ == "torch._tensor"
    return function in variables.torch.get_overridable_functions()


# These only call the method of the same name, and do not ask for an override themselves.
PYTHON_ALIASES = (torch.nn.functional.tanh, torch.nn.functional.sigmoid)

# What torch's transformer layers call in evaluation, unless they notice a function mode.
FUSED_LAYERS = (
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
    "_nested_tensor_from_mask",
)
