"""Records the body of a `with` block as one jaxpr.

`make_jaxpr` cannot do so: there is no function to call, and Haiku and Flax refuse to change state
under another trace. So the recorder is JAX's own staging trace, with its parent's identity. At the
end, the tracers that the program still holds are the results, and each then stands for its array.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, dtypes
from jax._src import linear_util as lu
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe

from autoprec._jax.jaxprs import closed_jaxpr
from autoprec._jax.types import AnyJaxpr, Array, Aval

_NEEDED = {
    pe.DynamicJaxprTrace: ("var_to_tracer", "_new_const", "invalidate", "frame", "tag"),
    pe.DynamicJaxprTracer: ("val", "parent"),
    pe.JaxprStackFrame: ("constvar_to_val", "get_eqns"),
    pe: ("_interleave_fun",),
    dtypes: ("register_canonicalize_value_handler",),
}
if _lacking := [
    name for owner, names in _NEEDED.items() for name in names if not hasattr(owner, name)
]:
    raise ImportError(
        f"autoprec cannot record a block on JAX {jax.__version__}, whose internals lack "
        f"{', '.join(_lacking)}. Upgrade autoprec, or install a JAX that its docs/limits.md lists."
    )


class Recorder(pe.DynamicJaxprTrace):
    """Stages ops as a jit would, under a trace that is staging itself."""

    def __init__(self, parent: Any) -> None:
        about = core.DebugInfo("autocast", "a block", None, None)
        super().__init__(about, parent_trace=parent, lower=parent.requires_low)
        self._weakref = parent._weakref
        self.tag = core.TraceTag()
        self._made: list[weakref.ref[Any]] = []

    def finish(self, results: Sequence[Any], depth: int) -> tuple[AnyJaxpr, list[Any], int]:
        """Returns the jaxpr, the tracer of each output, and how many are among `results`.

        Those come first. The others are merely still held, and may never be read. Each op loses
        the first `depth` entries of its name stack.
        """
        constants, eqns = dict(self.frame.constvar_to_val), self.frame.get_eqns()
        self.invalidate()
        relative = {id(x := eqn.source_info.name_stack): x for eqn in eqns} if depth else {}
        relative = {key: names[depth:] for key, names in relative.items()}
        for eqn in eqns if depth else ():
            info = eqn.source_info
            eqn.source_info = info.replace(name_stack=relative[id(info.name_stack)])
        for ref in self._made:
            if (tracer := ref()) is not None:
                tracer.parent = None  # Or each would keep its ancestors alive.
        tracer = None
        held = {id(x): x for ref in self._made if (x := ref()) is not None}
        first = [held.pop(id(x)) for x in results if id(x) in held]
        tracers = [*first, *held.values()]
        return closed_jaxpr(constants, [], [x.val for x in tracers], eqns), tracers, len(first)

    def var_to_tracer(self, *args: Any, **kwargs: Any) -> Any:
        tracer = super().var_to_tracer(*args, **kwargs)
        self._made.append(weakref.ref(tracer))
        return tracer

    def _new_const(self, aval: Aval, array: Array, *args: Any) -> Any:  # type: ignore[override]
        if type(array) is pe.DynamicJaxprTracer and isinstance(array.val, core.Literal):
            array = array.val.val  # So that the passes can read it.
        tracer = super()._new_const(aval, array, *args)
        self._made.append(weakref.ref(tracer))
        return tracer

    def process_custom_jvp_call(self, prim: Any, fun: Any, jvp: Any, args: Any, /, **p: Any) -> Any:
        results = super().process_custom_jvp_call(prim, fun, jvp, args, **p)
        if thunk := _params(results).get("jvp_jaxpr_fun"):
            thunk.f.written = jvp.f  # See `rule_key`.
            zeros = [p["symbolic_zeros"] and not _may_move(x) for x in args]
            with self._tracing_now(jvp) as wanted:
                wanted and thunk.call_wrapped(*zeros)  # It remembers its result.
        return results

    def process_custom_vjp_call(
        self, prim: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **p: Any
    ) -> Any:
        results = super().process_custom_vjp_call(prim, fun, fwd, bwd, args, **p)
        params, moving = _params(results), tuple(map(_may_move, args))
        with self._tracing_now(fwd) as wanted:
            if wanted and (late := params.get("fwd_jaxpr_thunk")):
                rule = pe._interleave_fun(fwd.with_unknown_names(), moving)
                avals = list(map(jax.typeof, args))
                jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(rule, avals, lower=self.requires_low)
                stored = [(store, store.val) for store in fwd.stores if store]

                def early(*asked: bool) -> Any:
                    if p["symbolic_zeros"] and asked != moving:
                        return late.call_wrapped(*asked)
                    for store, value in stored:
                        store.reset()
                        store.store(value)
                    return jaxpr, consts

                params["fwd_jaxpr_thunk"] = lu.wrap_init(early, debug_info=late.debug_info)
        return results

    @contextlib.contextmanager
    def _tracing_now(self, rule: Any) -> Any:
        """Yields whether a rule would run now without the block. It may read a variable."""
        trace = self.parent_trace
        while trace is not None and type(trace) is not pe.DynamicJaxprTrace:
            if isinstance(trace, (ad.JVPTrace, ad.LinearizeTrace)):
                break
            trace = getattr(trace, "parent_trace", None)
        wanted = isinstance(trace, (ad.JVPTrace, ad.LinearizeTrace)) and not self.requires_low
        with contextlib.suppress(Exception):  # If the rule is needed, JAX raises it again.
            yield wanted
        for store in filter(None, rule.stores if wanted else ()):
            store.reset()  # The caller expects only the function to have run.


def _params(results: Sequence[Any]) -> dict[str, Any]:
    return getattr(getattr(results[0], "parent", None), "params", {}) if results else {}


def _may_move(array: Array) -> bool:
    while isinstance(array, pe.DynamicJaxprTracer) and array.get_const() is not None:
        array = array.get_const()
    return isinstance(array, core.Tracer) and jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


class _Settled(pe.DynamicJaxprTracer):
    """A tracer of a block that has ended. It passes for its array, even to `isinstance`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return getattr(_array_of(self), name)


_array_of = vars(pe.DynamicJaxprTracer)["val"].__get__
dtypes.register_canonicalize_value_handler(_Settled, _array_of)  # So no op is ever bound on one.


def settle(tracer: Any, array: Array) -> None:
    """Makes a tracer that `Recorder.finish` returned stand for `array` from now on."""
    array = resolved(array)
    tracer.val = (
        array if isinstance(array, core.Tracer) else core.trace_ctx.trace.stage_value(array)
    )
    tracer.__class__ = _Settled


def resolved(leaf: Any) -> Any:
    """Returns the array that a settled tracer stands for, and anything else as it is."""
    return _array_of(leaf) if type(leaf) is _Settled else leaf
