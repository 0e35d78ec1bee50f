"""A call that is traced only if it is compiled.

A block cannot know which of its results will be read, or differentiated, and each of a head's takes
a loop to trace. This call, and each derivative of it, takes one equation until it is lowered. Like
`jax.checkpoint`, it saves only its operands for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import ad_util, core
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import JaxprEqn, Primitive

from autoprec._jax.jaxprs import evaluate, pushed, trace, without_dead_code
from autoprec._jax.types import Array, Aval

Function = Callable[..., Sequence[Any]]

_deferred_p = Primitive("autoprec_deferred")
_deferred_p.multiple_results = True


def deferred(
    fn: Function, avals: Sequence[Aval], args: Sequence[Any], jvp: Any = None
) -> list[Any]:
    """Returns `fn(*args)`, whose types are `avals`. `fn` must be pure, and hold no tracer.

    `jvp` is an optional shortcut with the signature of `pushed`, less the function. It is dropped
    under `vmap`, where what it saves for an operand that is not mapped would be.
    """
    return _deferred_p.bind(*args, fn=fn, avals=tuple(avals), jvp=jvp)


def deferred_tangents(
    fn: Function, avals: Sequence[Aval], args: Sequence[Any], dots: dict[int, Any]
) -> list[Any]:
    """Returns the tangents that `pushed` would, from one deferred call."""
    count, moving, types = len(args), list(dots), [aval.to_tangent_aval() for aval in avals]
    floats = [i for i, aval in enumerate(types) if aval.dtype != jax.dtypes.float0]

    def tangents(*xs: Array) -> list[Any]:
        found = pushed(fn, xs[:count], dict(zip(moving, xs[count:], strict=True)))[1]
        return [found[i] for i in floats]

    found = iter(deferred(tangents, [types[i] for i in floats], [*args, *dots.values()]))
    return [next(found) if i in floats else ad.Zero(aval) for i, aval in enumerate(types)]


def _jvp(args: Any, tangents: Any, *, fn: Function, avals: Any, jvp: Any) -> Any:
    dots = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    if jvp:
        out, tangents = jvp(args, dots)
        return out, list(map(ad_util.replace_rule_output_symbolic_zeros, tangents))
    return deferred(fn, avals, args), deferred_tangents(fn, avals, args, dots)


def _transpose(cotangents: Any, *args: Any, fn: Function, avals: Any, jvp: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(args)) if i not in linear]
    live = [i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    if not live:
        return [None] * len(args)

    def transposed(*xs: Array) -> list[Any]:
        given = dict(zip(known, xs, strict=False))

        def results(moved: dict[int, Any]) -> list[Any]:
            out = fn(*(x for _, x in sorted((given | moved).items())))
            return [out[i] for i in live]

        zeros = {i: ad.zeros_like_aval(aval) for i, aval in linear.items()}
        return list(jax.vjp(results, zeros)[1](list(xs[len(known) :]))[0].values())

    operands = [*(args[i] for i in known), *(cotangents[i] for i in live)]
    found = iter(deferred(transposed, [aval.to_ct_aval() for aval in linear.values()], operands))
    return [next(found) if i in linear else None for i in range(len(args))]


def _batch(axis: Any, args: Any, dims: Any, *, fn: Function, avals: Any, jvp: Any) -> Any:
    if all(dim is None for dim in dims):
        return deferred(fn, avals, args, jvp), [None] * len(avals)
    mapped = jax.vmap(fn, tuple(dims), spmd_axis_name=axis.spmd_name)
    avals = [core.unmapped_aval(axis.size, 0, x, axis.explicit_mesh_axis) for x in avals]
    return deferred(mapped, avals, args), [0] * len(avals)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes an argument before it.
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None

    def kept(items: Sequence[Any]) -> list[Any]:
        return [x for x, wanted in zip(items, used, strict=True) if wanted]

    fn, avals, jvp = (eqn.params[name] for name in ("fn", "avals", "jvp"))
    params = {"fn": lambda *xs: kept(fn(*xs)), "avals": tuple(kept(avals))}
    params["jvp"] = jvp and (lambda *xs: tuple(map(kept, jvp(*xs))))
    return [True] * len(eqn.invars), eqn.replace(outvars=kept(eqn.outvars), params=params)


def _run(*args: Any, fn: Function, avals: Any, jvp: Any) -> list[Any]:
    return evaluate(without_dead_code(trace(fn, [jax.typeof(x) for x in args])), args)


_deferred_p.def_impl(_run)
_deferred_p.def_abstract_eval(lambda *_, fn, avals, jvp: avals)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.fancy_primitive_batchers[_deferred_p] = _batch
pe.dce_rules[_deferred_p] = _prune
mlir.register_lowering(_deferred_p, mlir.lower_fun(_run))
