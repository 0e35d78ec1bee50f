"""Looks at the jaxprs that jit, scan and their kin hold, and swaps them for rewritten ones."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from autoprec import _jax
from autoprec._cast.values import CASTABLE, NARROW, dtype_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a jaxpr holds, at any depth.

    Attributes:
        floats: Whether it has any value that autocast could cast.
        plain: Whether it has no matmul, no 16-bit value and no custom derivative rule, so that
            the safety list changes nothing.
        flat: Whether it has no control flow, checkpoint or `shard_map`.
        cheap: Whether it is pure and could be part of a chain.
    """

    floats: bool
    plain: bool
    flat: bool
    cheap: bool


_summaries: weakref.WeakKeyDictionary[Any, Summary] = weakref.WeakKeyDictionary()
_rewrites: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def summarise(jaxpr: Any) -> Summary:
    """Returns what `jaxpr` holds."""
    jaxpr, _ = _jax.split_closed(jaxpr)
    if jaxpr not in _summaries:
        parts = [_summarise_eqn(eqn) for eqn in jaxpr.eqns]
        _summaries[jaxpr] = Summary(
            floats=any(part.floats for part in parts),
            plain=all(part.plain for part in parts),
            flat=all(part.flat for part in parts),
            cheap=all(part.cheap for part in parts) and not jaxpr.effects,
        )
    return _summaries[jaxpr]


def _summarise_eqn(eqn: Any) -> Summary:
    name, kind = eqn.primitive.name, safety.lookup(eqn.primitive.name).kind
    dtypes = {dtype_of(var.aval) for var in (*eqn.invars, *eqn.outvars)}
    floats = bool(dtypes & CASTABLE)
    if kind != safety.CALL:
        return Summary(
            floats=floats,
            plain=kind != safety.MATMUL and not dtypes & NARROW,
            flat=True,
            cheap=kind in safety.CHEAP_KINDS or (not floats and _makes_indices(eqn)),
        )
    inner = [summarise(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]
    expression = name == _jax.CUSTOM_JVP or _jax.is_plain_jit(eqn.primitive, eqn.params)
    return Summary(
        floats=floats or any(part.floats for part in inner),
        plain=name not in _jax.CUSTOM_RULES and all(part.plain for part in inner),
        flat=expression and all(part.flat for part in inner),
        cheap=expression and all(part.cheap for part in inner),
    )


def _makes_indices(eqn: Any) -> bool:
    """Integer and boolean arithmetic, as opposed to random bits or a kernel."""
    kinds = {getattr(dtype_of(var.aval), "kind", None) for var in (*eqn.invars, *eqn.outvars)}
    return kinds <= {"i", "b"} and not any(jaxprs_in_params(eqn.params))


def rewrite_params(
    params: dict[str, Any], key: Hashable, run: Callable[[Any, Sequence[Any]], Sequence[Any]]
) -> dict[str, Any]:
    """Returns `params` with each jaxpr replaced by a trace of `run(jaxpr, args)`.

    Types never change, so every other parameter stays valid. Rewrites are cached under `key`,
    which also lets JAX reuse what it has compiled.
    """

    def rewrite(item: Any) -> Any:
        if type(item) is tuple and item and all(map(_jax.is_jaxpr, item)):
            return tuple(map(rewrite, item))
        if not _jax.is_jaxpr(item):
            return item
        cache = _rewrites.setdefault(item, {})
        if key not in cache:
            cache[key] = _jax.retrace(item, lambda *args: run(item, args))
        return cache[key]

    return {name: rewrite(item) for name, item in params.items()}


def widen_combiner(params: dict[str, Any]) -> dict[str, Any]:
    """Returns a scatter's parameters with its scalar combining function retraced in float32."""
    combiner = params.get("update_jaxpr")
    if combiner is None:
        return params
    cache = _rewrites.setdefault(combiner, {})
    if "combiner" not in cache:
        avals = [var.aval.update(dtype=F32) for var in combiner.invars]
        cache["combiner"] = _jax.retrace(
            combiner, lambda *args: jax.core.eval_jaxpr(combiner, (), *args), avals
        )
    return {**params, "update_jaxpr": cache["combiner"]}
