"""Every use of JAX's internals, and every difference between its releases.

JAX has no public form of these yet. Each can go when `jax.extend` gains one.
"""

import contextlib
import copy as copying
import gc
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import core, literals, sharding_impls, source_info_util
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, primitives, set_current_trace

JIT = primitives.jit_p.name
CHECKPOINT = primitives.remat_p.name
CUSTOM_JVP = primitives.custom_jvp_call_p.name
CUSTOM_RULES = (CUSTOM_JVP, primitives.custom_vjp_call_p.name)

LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"

NO_NAMES = source_info_util.NameStack()

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_INTERNAL = (_JAX_FOLDER, os.path.dirname(__file__) + os.sep, contextlib.__file__)

# Errors, `explain` and profiles should point at the user's line rather than ours.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


# Traces


class Interceptor(core.Trace):
    """A trace without tracers, which sends every kind of bind to `intercept`."""

    def __init__(self, parent: core.Trace) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        # Haiku and NNX refuse to change state at another trace level, and compare this.
        self._weakref = parent._weakref

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        """Stands in for `primitive.bind(*args, **params)`."""
        raise NotImplementedError

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        return self.intercept(primitive, args, params)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.intercept(primitive, args, {**params, "subfuns": (fun, jvp)})

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.intercept(primitive, args, {**params, "subfuns": (fun, fwd, bwd)})

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        layout = []  # JAX wants the results back in the flat tree that `fun` returns.

        def body(*args: Any) -> Any:
            tree = fun(*args)
            layout.append(tree.unpack_aux()[0].map(lambda _: None))
            return tree

        results = self.intercept(primitive, args, {**params, "subfuns": (body,)})
        return layout[-1].update(list(results))

    def stage_value(self, value: Any) -> Any:
        with set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(value)

    # JAX 0.10 alone calls these two.

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self.intercept(primitive, args, {**params, "subfuns": (fun,)})

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)  # type: ignore[attr-defined,unused-ignore]


def current_trace() -> Any:
    return core.trace_ctx.trace or core.eval_trace


def is_staging(trace: Any, until: type | tuple[()] = ()) -> bool:
    """Returns whether `trace` or one below it builds a jaxpr, looking no further than `until`."""
    while trace is not None and not isinstance(trace, (until, pe.DynamicJaxprTrace)):
        trace = getattr(trace, "parent_trace", None)
    return isinstance(trace, pe.DynamicJaxprTrace)


# Primitives


def primitive_names() -> set[str]:
    """Returns the name of every primitive defined so far. JAX keeps no register of them."""
    return {item.name for item in gc.get_objects() if issubclass(type(item), Primitive)}


def result_avals(primitive: Primitive, params: dict[str, Any], avals: Sequence[Any]) -> list[Any]:
    """Returns the types of an op's results, and raises what JAX would for bad operands."""
    out, _ = primitive.abstract_eval(*avals, **params)
    return list(out) if primitive.multiple_results else [out]


def convert(array: Any, dtype: np.dtype, weak_type: bool) -> Any:
    return lax.convert_element_type_p.bind(
        array, new_dtype=dtype, weak_type=weak_type, sharding=None
    )


def copy(array: Any) -> Any:
    return lax.copy_p.bind(array)


def broadcast(array: Any, shape: tuple[Any, ...], like: Any) -> Any:
    """Broadcasts a scalar, or an array of the same rank, and shards it as `like` is."""
    sharding = jax.typeof(like).sharding
    explicit = like.shape == shape and any(sharding.spec)
    dimensions = tuple(range(array.ndim))
    return lax.broadcast_in_dim(
        array, shape, dimensions, out_sharding=sharding if explicit else None
    )


def as_array(value: Any) -> Any:
    """Returns a jaxpr's constant as the array that running the jaxpr would have returned."""
    constant = (np.ndarray, np.generic, literals.TypedNdArray, bool, int, float, complex)
    is_number = isinstance(value, constant) and jax.typeof(value).dtype != jax.dtypes.float0
    return current_trace().stage_value(value) if is_number else value


# Source information


def name_stack() -> Any:
    return source_info_util.current_name_stack()


def source_info(traceback: bool = False) -> Any:
    """Returns the current name stack, with a traceback if asked, since that takes time."""
    return (
        source_info_util.current() if traceback else source_info_util.SourceInfo(None, name_stack())
    )


def located(traceback: Any, names: Any) -> contextlib.AbstractContextManager[None]:
    """Gives the ops bound inside this name stack, and this traceback unless it is None."""
    return source_info_util.user_context(traceback, name_stack=names)


def is_scope(entry: Any) -> bool:
    """Returns whether a name stack's entry is a named scope rather than a transformation."""
    return isinstance(entry, source_info_util.Scope)


def common_prefix(stacks: Sequence[Any]) -> Any:
    columns = zip(*(stack.stack for stack in stacks), strict=False)
    return stacks[0][: sum(1 for _ in itertools.takewhile(lambda c: len(set(c)) == 1, columns))]


def is_internal_file(filename: str) -> bool:
    return filename.startswith(_INTERNAL)


# Jaxprs. From JAX 0.12, `ClosedJaxpr` is `Jaxpr`.


def is_jaxpr(item: Any) -> bool:
    return isinstance(item, (Jaxpr, ClosedJaxpr))


def split_closed(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr's equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_library(jaxpr: Any) -> bool:
    """Returns whether the traced function is one of JAX's own."""
    return _JAX_FOLDER in (split_closed(jaxpr)[0].debug_info.func_src_info or "")


def is_plain_jit(primitive: Primitive, params: dict[str, Any]) -> bool:
    """Returns whether this is a jit that asks for nothing but its function's result."""
    return (
        primitive.name == JIT
        and not any(params["donated_invars"])
        and not params["compiler_options_kvs"]
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and all(
            isinstance(sharding, sharding_impls.UnspecifiedValue)
            for sharding in (*params["in_shardings"], *params["out_shardings"])
        )
    )


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a jaxpr with the same inputs and outputs, and no op that they don't need."""
    jaxpr, consts = split_closed(closed)
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(jaxpr, consts)


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """Returns how many constants and how many carries a scan has."""
    if "num_carry" in params:  # Until JAX 0.10 is dropped.
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def to_numpy(value: Any) -> np.ndarray:
    """Returns a concrete value. Inside an eager `shard_map`, the devices are its first axis."""
    return np.asarray(value.val if isinstance(value, core.Tracer) else value)


def retrace(like: Any, fn: Callable[..., Any], avals: Sequence[Any] | None = None) -> Any:
    """Returns `fn` as a jaxpr without dead code that can stand where `like` does."""
    original, had_consts = split_closed(like)
    avals = [var.aval for var in original.invars] if avals is None else avals
    jaxpr, consts = _trace(fn, avals, original.debug_info)
    if consts and not had_consts:  # Not every primitive takes constants, but a jit holds its own.
        jaxpr, consts = _trace(jax.jit(fn), avals, original.debug_info)
    if not consts:
        jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(jaxpr, consts) if isinstance(like, ClosedJaxpr) else jaxpr


def _trace(fn: Callable[..., Any], avals: Sequence[Any], debug_info: Any) -> tuple[Any, list[Any]]:
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(fn, debug_info=debug_info), avals)
    return jaxpr, consts


# Custom derivative rules and other functions that primitives take


def decorate(function: Any, decorator: Callable[[Any], Any]) -> Any:
    """Returns one of a bind's `subfuns` with `decorator` around it."""
    if not isinstance(function, lu.WrappedFun):
        return decorator(function)
    if not function.transforms and hasattr(function.f, "call_with_accums"):
        rule = copying.copy(function.f)  # Autodiff looks for this class to pass it references.
        rule.bwd = decorator(rule.bwd)  # type: ignore[attr-defined]
        return lu.wrap_init(rule, debug_info=function.debug_info)
    return function.wrap(_call_decorated, (decorator,), None)


def _call_decorated(fn: Any, decorator: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    return decorator(fn)(*args, **kwargs)


def stage_custom_jvp(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Returns a jaxpr that makes this one call. Follow its use with `forget_jvp_result`."""
    debug_info = params["subfuns"][0].debug_info.with_unknown_names()
    avals = [jax.typeof(arg) for arg in args]
    jaxpr, consts = _trace(lambda *args: primitive.bind(*args, **params), avals, debug_info)
    return ClosedJaxpr(jaxpr, consts)


def forget_jvp_result(params: dict[str, Any]) -> None:
    """`custom_jvp` expects either its function or its rule to have run, and staging ran both."""
    for store in params["subfuns"][1].stores:
        if store is not None:
            store.reset()
