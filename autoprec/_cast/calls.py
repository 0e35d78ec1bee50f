"""The ops that hold a program: jit, scan, cond, custom derivatives and their kin."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from autoprec import _jax
from autoprec._cast import by_use
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._facts import pasts
from autoprec._facts.summaries import summarise
from autoprec._jax import AnyJaxpr, Params
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import F32

# The declared types of a function's arguments, and a list for it to add those of its results to.
Boundary = tuple[Sequence[Any], list[Any]]


class Reenter(Protocol):
    def __call__(
        self, fn: Callable[..., Any], site: Site, boundary: Boundary | None, *, rewrites: bool
    ) -> Callable[..., Any]:
        """Returns `fn` so that it runs under the site's policy whenever JAX calls it.

        Given a boundary, it takes and returns float32 in place of 16 bits.
        """


def is_whole(op: Op, staging: bool) -> bool:
    """Returns whether a call is bound as it is, since the policy changes nothing in it."""
    if op.primitive.name != _jax.JIT:
        return _jax.is_foreign_call(op.params)
    jaxpr, policy = op.params["jaxpr"], op.site.policy
    summary = summarise(jaxpr)
    if not summary.floats or not summary.plain or policy.ops:
        return not summary.floats
    if _jax.is_library(jaxpr):  # JAX has its derivative cached.
        return all(value.past.widened_from is None for value in op.operands) or not staging
    return not staging and not policy.modules


def inlines(op: Op, staging: bool) -> bool:
    """Returns whether `op` is a jit that is a mere part of an expression, as `jnp.dot`'s is."""
    if not _jax.is_plain_jit(op.primitive, op.params) or op.site.handled:
        return False
    if op.entry.kind != safety.CALL or is_whole(op, staging):
        return False
    summary = summarise(op.params["jaxpr"])
    return (summary.flat and _jax.is_library(op.params["jaxpr"])) or (summary.cheap and staging)


def by_its_use(op: Op) -> Op:
    """Returns a call at a site that says so, if its matmuls are in a loop to a tolerance."""
    site = op.site
    if not site.policy.by_use or not by_use.holds_tolerance_loop(op):
        return op
    return op._replace(site=site._replace(use=uses.LINEAR_ALGEBRA))


def with_bodies_cast(op: Op, run_body: Callable[..., list[Any]], reenter: Reenter) -> Op:
    """Returns a call that holds jaxprs, with `run_body(jaxpr, arrays, pasts, site)` for each.

    Types never change, so each drops into its place. The cache lets JAX reuse what it has compiled.
    """
    site = op.site._replace(
        # Unless a rule reads the path, it would only split the cache.
        path=op.site.path if op.site.policy.modules else (),
        checkpointed=op.site.checkpointed or _jax.is_checkpoint(op.primitive.name, op.params),
    )
    # An eager call's operands have other pasts each time, and it should compile once.
    through = op.eqn and pasts.Pasts().through(op.eqn, [value.past for value in op.operands])
    bodies = zip(_jax.entered(op.eqn), through[1], strict=True) if through else ()
    given = {_jax.split_closed(body.jaxpr)[0]: tuple(inputs) for body, inputs in bodies}

    def program(jaxpr: AnyJaxpr) -> Any:
        inputs = given.get(_jax.split_closed(jaxpr)[0])
        return _jax.cached_on(
            jaxpr,
            (site, inputs),
            lambda jaxpr: _jax.retrace(jaxpr, lambda *xs: run_body(jaxpr, xs, inputs, site)),
        )

    def rule(fn: Callable[..., Any], kind: str) -> Any:
        return reenter(fn, _in_rule(op.site, kind), None, rewrites=True)

    return op._replace(params=_jax.map_call(op.params, program, rule))


def with_functions_cast(op: Op, reenter: Reenter, boundary: Boundary | None) -> Op:
    """Returns a `custom_jvp`, `custom_vjp` or `shard_map` whose functions run under the policy."""
    # A derivative never looks inside the function of a custom rule.
    ruled = op.primitive.name == _jax.CUSTOM_JVP
    site = op.site._replace(checkpointed=op.site.checkpointed or ruled)
    cheap = ruled and op.eqn is not None and summarise(op.eqn.params["call_jaxpr"]).cheap

    def cast(function: Any, kind: str) -> Any:
        rewrites = boundary is None and not cheap
        return _jax.decorate(
            function, lambda fn: reenter(fn, _in_rule(site, kind), boundary, rewrites=rewrites)
        )

    functions = tuple(map(cast, op.params["subfuns"], ("", "forward", "backward")))
    return op._replace(params={**op.params, "subfuns": functions})


def with_wide_combiner(params: Params) -> dict[str, Any]:
    """Returns a scatter's parameters with its scalar combining function retraced in float32."""
    combiner = params.get("update_jaxpr")
    if combiner is None:
        return params

    def widened(jaxpr: AnyJaxpr) -> Any:
        avals = [var.aval.update(dtype=F32) for var in jaxpr.invars]
        return _jax.retrace(jaxpr, lambda *args: _jax.evaluate(jaxpr, args), avals)

    return {**params, "update_jaxpr": _jax.cached_on(combiner, F32, widened)}


def _in_rule(site: Site, kind: str) -> Site:
    rule = kind if kind == "backward" else site.custom_rule or kind
    feeds = site.feeds if kind == "forward" else None
    return site._replace(custom_rule=rule, feeds=feeds, surveyed=site.surveyed and not kind)
