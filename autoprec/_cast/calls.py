"""The ops that hold a program: jit, scan, cond, custom derivatives and their kin."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from autoprec import _jax
from autoprec._cast import by_use, programs
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._policy import safety, uses

# The declared types of a function's arguments, and a list for it to add those of its results to.
Boundary = tuple[Sequence[Any], list[Any]]
# Returns `fn` so that it runs under the site's policy whenever JAX calls it. Given a boundary, it
# takes and returns float32 in place of 16 bits.
Reenter = Callable[[Callable[..., Any], Site, Boundary | None], Any]


def is_whole(op: Op, staging: bool) -> bool:
    """Returns whether a call is bound as it is, since the policy changes nothing in it."""
    if op.primitive.name != _jax.JIT:
        return _jax.is_foreign_call(op.params)
    jaxpr, policy = op.params["jaxpr"], op.site.policy
    summary = programs.summarise(jaxpr)
    if not summary.floats or not summary.plain or policy.ops:
        return not summary.floats
    if summary.cheap and _jax.is_library(jaxpr):  # JAX has its derivative cached.
        return all(value.past.widened_from is None for value in op.operands) or not staging
    return not staging and not policy.modules


def inlines(op: Op, staging: bool) -> bool:
    """Returns whether `op` is a jit that is a mere part of an expression, as `jnp.dot`'s is."""
    if not _jax.is_plain_jit(op.primitive, op.params) or op.site.handled:
        return False
    if op.entry.kind != safety.CALL or is_whole(op, staging):
        return False
    summary = programs.summarise(op.params["jaxpr"])
    return (summary.flat and _jax.is_library(op.params["jaxpr"])) or (summary.cheap and staging)


def by_its_use(op: Op) -> Op:
    """Returns a call at a site that says so, if its matmuls are in a loop to a tolerance."""
    site = op.site
    if not site.policy.by_use or not by_use.holds_tolerance_loop(op):
        return op
    region = dataclasses.replace(site.region, use=uses.TOLERANCE)
    return op._replace(site=dataclasses.replace(site, region=region))


def with_bodies_cast(op: Op, run_body: Callable[..., list[Any]], reenter: Reenter) -> Op:
    """Returns a call that holds jaxprs, with `run_body(jaxpr, arrays, site)` in place of each."""
    site = dataclasses.replace(
        op.site,
        # Unless a rule reads the path, it would only split the cache.
        path=op.site.path if op.site.policy.modules else (),
        checkpointed=op.site.checkpointed or _jax.is_checkpoint(op.primitive.name, op.params),
    )

    def program(jaxpr: Any) -> Any:
        return programs.rewritten(jaxpr, site, lambda jaxpr, args: run_body(jaxpr, args, site))

    def rule(fn: Callable[..., Any], kind: str) -> Any:
        return reenter(fn, _in_rule(op.site, kind), None)

    return op._replace(params=_jax.map_call(op.params, program, rule))


def with_functions_cast(op: Op, reenter: Reenter, boundary: Boundary | None) -> Op:
    """Returns a `custom_jvp`, `custom_vjp` or `shard_map` whose functions run under the policy."""

    def cast(function: Any, kind: str) -> Any:
        return _jax.decorate(function, lambda fn: reenter(fn, _in_rule(site, kind), boundary))

    # A derivative never looks inside the function of a custom rule.
    ruled = op.primitive.name == _jax.CUSTOM_JVP
    site = dataclasses.replace(op.site, checkpointed=op.site.checkpointed or ruled)
    functions = tuple(map(cast, op.params["subfuns"], ("", "forward", "backward")))
    return op._replace(params={**op.params, "subfuns": functions})


def _in_rule(site: Site, kind: str) -> Site:
    return dataclasses.replace(
        site, custom_rule=kind if kind == "backward" else site.custom_rule or kind
    )
