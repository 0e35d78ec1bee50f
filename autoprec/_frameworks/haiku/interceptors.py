"""Haiku's interceptors: module rules, initialisers and the dtype in which parameters are kept."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np

from autoprec._blocks.context import autocast, current_policy
from autoprec._cast.trees import cast_tree, is_narrow, widen
from autoprec._frameworks import calls
from autoprec._frameworks.haiku import float32, internals
from autoprec._frameworks.haiku.init import in_float32
from autoprec._frameworks.registry import outermost_only
from autoprec._policy.dtypes import F32, NAMES


class _State(threading.local):
    def __init__(self) -> None:
        # For each transform that is running an `hk.layer_stack`, the path of that stack.
        self.layer_stacks: dict[int, str] = {}


_state = _State()


@contextlib.contextmanager
def intercept() -> Iterator[None]:
    """Intercepts this thread's Haiku modules, inside or outside `hk.transform`."""
    float32.widen_live_statistics()
    with _installed(), _float32_during_init():
        yield


def _float32_during_init() -> contextlib.AbstractContextManager[Any]:
    initialising = internals.transforms() and hk.running_init()
    return in_float32() if initialising else contextlib.nullcontext()


@outermost_only
def _installed() -> Iterator[None]:
    callbacks = internals.outermost(
        param_creator=_create_param,
        param_getter=_get_param,
        state_creator=_create_state,
        state_getter=_get_state,
        state_setter=float32.set_state,
    )
    try:
        with hk.intercept_methods(_call_method), callbacks:
            yield
    finally:
        _state.layer_stacks.clear()


def _call_method(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    _track_layer_stack(module, context.method_name)
    bound = functools.partial(method, *args, **kwargs)
    if current_policy() is None:
        return bound()
    float32.widen_live_statistics()
    # A module under construction has no name yet, and what a lift returns is parameters.
    if not hasattr(module, "module_name") or internals.is_lift(module):
        return bound()
    # Only Haiku's own methods are known to take their parameters' dtype from their input.
    # A subclass reaches them through inheritance or `super()`.
    if context.orig_class in float32.MODULES:
        bound = functools.partial(float32.run, module, method, args, kwargs)
    default = "f32" if isinstance(module, float32.MODULES) else None
    with _float32_during_init():
        return calls.run(_as_call(module), bound, default=default)


def _track_layer_stack(module: hk.Module, method_name: str) -> None:
    """Notes a stack's name. Its layers run next, in a transform that knows nothing of it."""
    transform = internals.transforms()[-1]
    prefix = internals.layer_stack_prefix(module) if method_name == "__call__" else None
    if prefix:
        _state.layer_stacks[id(transform)] = prefix
        transform.add_teardown_callback(lambda: _state.layer_stacks.pop(id(transform), None))
    else:
        _state.layer_stacks.pop(id(transform), None)


def _as_call(module: hk.Module) -> calls.ModuleCall:
    """Gives a module the path under which its parameters are stored."""
    stacks = (_state.layer_stacks.get(id(outer)) for outer in internals.transforms()[:-1])
    name = "/".join([*filter(None, stacks), module.module_name])
    return calls.ModuleCall(module, tuple(name.split("/")))


def _create_param(
    create: Callable[..., Any], shape: Sequence[int], dtype: Any, init: Any, context: Any
) -> Any:
    dtype = _dtype_asked_for(context)
    storage = _param_dtype(context) if dtype in NAMES else None
    with autocast(enabled=False):
        value = create(shape, dtype, init)
        return cast_tree(value, storage)


def _get_param(get: Callable[[Any], Any], value: Any, context: Any) -> Any:
    call = float32.widened(context.module)
    asked = _dtype_asked_for(context)
    stored_apart = asked in NAMES and _param_dtype(context) is not None
    if stored_apart:
        value = cast_tree(value, F32 if call else asked)
    seen = get(value)
    if call is None:
        return seen
    call.operand_dtypes.add(asked if stored_apart else seen.dtype)
    return widen(seen)


def _create_state(
    create: Callable[..., Any], shape: Sequence[int], dtype: Any, init: Any, context: Any
) -> Any:
    with autocast(enabled=False):
        if float32.widened(context.module) is None:
            return create(shape, dtype, init)
        return widen(create(shape, _dtype_asked_for(context), init))


def _get_state(get: Callable[[Any], Any], value: Any, context: Any) -> Any:
    call = float32.widened(context.module)
    seen = get(value)
    if call and hk.mixed_precision.current_policy() is not None and is_narrow(seen):
        # hk.mixed_precision rounds state on every read, which would stall a running average.
        call.operand_dtypes.add(seen.dtype)
        seen = value
    return widen(seen) if call else seen


def _dtype_asked_for(context: hk.GetterContext) -> Any:
    """Returns the dtype that the module would ask for had its input not been cast up."""
    call = float32.widened(context.module)
    dtype = jax.dtypes.canonicalize_dtype(context.original_dtype, allow_extended_dtype=True)
    return call.input_dtype if call and call.input_dtype is not None and dtype == F32 else dtype


def _param_dtype(context: hk.GetterContext) -> np.dtype | None:
    """Returns the `param_dtype` that holds for a parameter. `hk.mixed_precision` comes first."""
    policy, module = current_policy(), context.module
    if policy is None or hk.mixed_precision.current_policy() is not None:
        return None
    inside = any(call.module is module for call in calls.running()[-1:])
    if policy.modules and module is not None and not inside:
        # The parameter belongs to a constructor or an `hk.name_scope`, which opened no region.
        with calls.region(_as_call(module)):
            policy = current_policy()
    return policy.param_dtype if policy else None
