"""Looks at the jaxprs that jit, scan and their kin hold, and swaps them for rewritten ones."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from autoprec import _jax
from autoprec._cast.values import CASTABLE, NARROW, dtype_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a jaxpr holds, at any depth.

    Attributes:
        names: The names of its primitives.
        floats: Whether it has any value that autocast could cast.
        plain: Whether it has no matmul, no 16-bit value and no custom derivative rule, so that
            the safety list changes nothing.
        flat: Whether it has no control flow, checkpoint or `shard_map`.
        cheap: Whether it is pure and could be part of a chain.
    """

    names: frozenset[str]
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
        parts = [summarise_eqn(eqn) for eqn in jaxpr.eqns]
        _summaries[jaxpr] = Summary(
            names=frozenset().union(*(part.names for part in parts)),
            floats=any(part.floats for part in parts),
            plain=all(part.plain for part in parts),
            flat=all(part.flat for part in parts),
            cheap=all(part.cheap for part in parts) and not jaxpr.effects and not jaxpr.constvars,
        )
    return _summaries[jaxpr]


def summarise_eqn(eqn: Any) -> Summary:
    """Returns what one equation is or holds."""
    name, kind = eqn.primitive.name, safety.lookup(eqn.primitive.name).kind
    dtypes = {dtype_of(var.aval) for var in (*eqn.invars, *eqn.outvars)}
    floats = bool(dtypes & CASTABLE)
    if kind != safety.CALL:
        # Integer and boolean arithmetic is cheap, as opposed to random bits or a kernel.
        indices = all(getattr(dtype, "kind", None) in ("i", "b") for dtype in dtypes)
        return Summary(
            names=frozenset((name,)),
            floats=floats,
            plain=kind != safety.MATMUL and not dtypes & NARROW,
            flat=True,
            cheap=kind in safety.CHEAP_KINDS or name == "iota" or (indices and _is_pure(eqn)),
        )
    inner = list(map(summarise, _jax.bodies(eqn)))
    expression = name == _jax.CUSTOM_JVP or _jax.is_plain_jit(eqn.primitive, eqn.params)
    return Summary(
        names=frozenset().union(*(part.names for part in inner)),
        floats=floats or any(part.floats for part in inner),
        plain=name not in (*_jax.CUSTOM_RULES, _jax.HIJAX) and all(part.plain for part in inner),
        flat=expression and all(part.flat for part in inner),
        cheap=expression and all(part.cheap for part in inner),
    )


def _is_pure(eqn: Any) -> bool:
    return not eqn.effects and not _jax.bodies(eqn)


def rewritten(jaxpr: Any, key: Hashable, run: Callable[[Any, Sequence[Any]], Sequence[Any]]) -> Any:
    """Returns a trace of `run(jaxpr, args)`.

    Types never change, so it drops into `jaxpr`'s place. It is cached under `key`, which also
    lets JAX reuse what it has compiled.
    """
    cache = _rewrites.setdefault(jaxpr, {})
    if key not in cache:
        cache[key] = _jax.retrace(jaxpr, lambda *args: run(jaxpr, args))
    return cache[key]


def widen_combiner(params: dict[str, Any]) -> dict[str, Any]:
    """Returns a scatter's parameters with its scalar combining function retraced in float32."""
    combiner = params.get("update_jaxpr")
    if combiner is None:
        return params
    cache = _rewrites.setdefault(combiner, {})
    if "combiner" not in cache:
        avals = [var.aval.update(dtype=F32) for var in combiner.invars]
        cache["combiner"] = _jax.retrace(
            combiner, lambda *args: _jax.evaluate(combiner, args), avals
        )
    return {**params, "update_jaxpr": cache["combiner"]}
