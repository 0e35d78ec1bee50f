"""JAX's stack of traces, and a trace of our own to put on it."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import set_current_trace

from autoprec._jax.types import Array, Params, Primitive

LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_ENTERED = (
    *("jit", "scan", "while_cond", "while_body", "fori_loop", "cond", "switch"),
    "checkpoint / remat",
)


class Interceptor(core.Trace):
    """A trace without tracers, which sends every kind of bind to `intercept`."""

    def __init__(self, parent: core.Trace) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        # Haiku and NNX refuse to change state at another trace level, and compare this.
        self._weakref = parent._weakref

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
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
    nearest = next((t for t in stack(trace) if isinstance(t, (until, pe.DynamicJaxprTrace))), None)
    return isinstance(nearest, pe.DynamicJaxprTrace)


def reached_unchanged(kind: type) -> Any:
    """Returns the trace of this kind to which every op bound here is sure to come, if there is one.

    On the way it may be mapped, or become part of a jit, a loop, a branch or a checkpoint.
    """
    for trace in stack(current_trace()):
        if isinstance(trace, kind):
            return trace
        staged = type(trace) is pe.DynamicJaxprTrace and _purpose(trace) in _ENTERED
        if not staged and not isinstance(trace, batching.BatchTrace):
            break
    return None


def named_axes() -> tuple[Any, ...]:
    """Returns the names of the axes that `vmap`, `pmap` or `shard_map` maps here."""
    return tuple(core.get_axis_env().axis_sizes)


def tracks_varying(axis: Any) -> bool:
    """Returns whether types say which values differ along a mapped axis."""
    return axis in jax.typeof(jax.lax.axis_index(axis)).mat.varying


def takes_custom_rules(trace: Any) -> bool:
    """Returns whether a `custom_jvp` can be bound here. `jet` and `sparsify` fail on most."""
    return {"sparsify", "JetTrace", "SparseTrace"}.isdisjoint(map(_purpose, stack(trace)))


def is_being_checked() -> bool:
    """Returns whether `checkify` is tracing. What it makes of symbolic zeros has no derivative."""
    return _purpose(current_trace()) == "checkify"


def _purpose(trace: Any) -> str:
    """Returns what a trace stages a jaxpr for, or else the name of its class."""
    if isinstance(trace, pe.DynamicJaxprTrace):
        return getattr(trace.frame.debug_info, "traced_for", "")
    return type(trace).__name__


def is_tracer(array: Array) -> bool:
    return isinstance(array, core.Tracer)


def mapped_size(array: Array) -> int:
    """Returns how many arrays this one stands for, under the `vmap`s that can be seen from it."""
    size = 1
    while isinstance(array, (batching.BatchTracer, ad.JVPTracer, ad.LinearizeTracer)):
        mapped = isinstance(array, batching.BatchTracer)
        if mapped and isinstance(array.batch_dim, int):
            size *= n if isinstance(n := array.val.shape[array.batch_dim], int) else 1
        array = array.val if mapped else array.primal
    return size


def to_numpy(value: Any) -> np.ndarray:
    """Returns a concrete value. Inside an eager `shard_map`, the devices are its first axis."""
    return np.asarray(value.val if is_tracer(value) else value)


def stack(trace: Any) -> Iterator[Any]:
    """Yields a trace and those below it."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
