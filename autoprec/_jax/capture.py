"""Records the body of a `with` block as one jaxpr.

`make_jaxpr` cannot do so: there is no function to call, and Haiku and Flax refuse to change state
under another trace. So the recorder is JAX's own staging trace, with its parent's identity. At the
end, the tracers that the program still holds are the results, and each then stands for its array.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core, dtypes
from jax._src.interpreters import partial_eval as pe

import autoprec._jax.early_rules as early_rules
from autoprec._jax.jaxprs import closed_jaxpr
from autoprec._jax.ops import CUSTOM_RULES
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
        self._order = early_rules.order_of(parent)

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
        eqn = tracer.parent
        if (
            self._order
            and eqn
            and tracer.val is eqn.outvars[0]
            and eqn.primitive.name not in CUSTOM_RULES
        ):
            early_rules.trace_bodies(eqn, self._order)
        return tracer

    def _new_const(self, aval: Aval, array: Array, *args: Any) -> Any:  # type: ignore[override]
        if type(array) is pe.DynamicJaxprTracer and isinstance(array.val, core.Literal):
            array = array.val.val  # So that the passes can read it.
        tracer = super()._new_const(aval, array, *args)
        self._made.append(weakref.ref(tracer))
        return tracer

    def process_custom_jvp_call(self, prim: Any, fun: Any, jvp: Any, args: Any, /, **p: Any) -> Any:
        rule = early_rules.with_values(jvp, args) if self._order else jvp
        results = self._staged(super().process_custom_jvp_call, prim, fun, [rule], args, p)
        if params := _params(results):
            params["jvp_jaxpr_fun"].f.written = jvp.f  # See `rule_key`.
            if self._order:
                early_rules.trace_jvp(params, rule, args, self._order)
        return results

    def process_custom_vjp_call(
        self, prim: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **p: Any
    ) -> Any:
        fwd = early_rules.with_values(fwd, args, 2) if self._order else fwd
        results = self._staged(super().process_custom_vjp_call, prim, fun, [fwd, bwd], args, p)
        if self._order and (params := _params(results)):
            early_rules.trace_fwd(params, fwd, args, self._order)
        return results

    def _staged(self, stage: Any, prim: Any, fun: Any, rules: Any, args: Any, params: Any) -> Any:
        try:
            return stage(prim, fun, *rules, args, **params)
        except (TypeError, IndexError):
            if not self._order:
                raise
        # A derivative runs only the rule, so the function too may need a number's value.
        return stage(prim, early_rules.with_values(fun, args), *rules, args, **params)


def _params(results: Sequence[Any]) -> dict[str, Any]:
    """Returns the parameters of a custom derivative that was staged, as opposed to lowered."""
    params = getattr(getattr(results[0], "parent", None), "params", {}) if results else {}
    return params if "call_jaxpr" in params and not results[0]._trace.requires_low else {}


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
