"""Brings into the open the part of a scan that need not be in a loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._facts.expansions import Expansions
from autoprec._jax import AnyJaxpr, Array, Eqn, Var, size_of
from autoprec._passes.loss_head import finding
from autoprec._policy import safety


def opened(scan: Eqn) -> AnyJaxpr | None:
    """Returns a scan of one step as that step, and one that stacks logits with its head last."""
    [body], length = _jax.entered(scan), scan.params["length"]
    jaxpr, consts = _jax.split_closed(closed := _jax.inlined(body.jaxpr, lines=True))
    carries, count = len(body.carries), body.carries.start

    def only_step(*arrays: Array) -> list[Array]:
        results = _jax.evaluate(
            closed, [x[0] if i in body.rows else x for i, x in enumerate(arrays)]
        )
        return [*results[:carries], *(jnp.asarray(x)[None] for x in results[carries:])]

    if length == 1:
        return _jax.trace(only_step, [x.aval for x in scan.invars])
    passed = None if consts else _passed_to_head(jaxpr, count, carries, length)
    if passed is None:
        return None
    first = _jax.assemble(jaxpr.invars, [*jaxpr.outvars[:carries], *passed], jaxpr.eqns)
    second = _jax.assemble([*jaxpr.invars[:count], *passed], jaxpr.outvars[carries:], jaxpr.eqns)

    def split(*arrays: Array) -> list[Array]:
        fixed, start, rows = body.split(arrays)

        def step(carry: list[Array], row: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            results = _jax.evaluate(first, [*fixed, *carry, *row])
            return results[:carries], results[carries:]

        options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacks = lax.scan(step, start, rows, **options)
        head = jax.vmap(lambda row: _jax.evaluate(second, [*fixed, *row]), axis_size=length)
        return [*carry, *head(stacks)]

    return _jax.trace(split, [x.aval for x in scan.invars])


def _passed_to_head(body: AnyJaxpr, consts: int, carries: int, length: int) -> list[Var] | None:
    """Returns what a loop must stack for its head to follow it, if that is below the logits."""
    looped = set(_jax.needed(body.eqns, body.outvars[:carries]))
    sizes = Expansions().facts(body, [0] * len(body.invars))
    fixed, later, after = set(body.invars[:consts]), set[Var](), list[Eqn]()
    for eqn in body.eqns:
        operands = _jax.variables(eqn.invars)
        is_head = summaries.is_product(eqn) and sizes[eqn.outvars[0]] * length >= finding.MIN_LOGITS
        if eqn not in looped and (is_head or not later.isdisjoint(operands)):
            later.update(eqn.outvars)
            after.append(eqn)
        elif fixed.issuperset(operands) and summaries.is_cheap(eqn):
            fixed.update(eqn.outvars)
    stacks = _jax.variables(body.outvars[carries:])
    # If the loop reduces its logits itself, it holds fewer than we would.
    returned = max((sizes[var] for var in later.intersection(stacks)), default=0)
    follows = all(
        summaries.summarise_eqn(x).cheap or safety.has(x, safety.LABEL) for x in after[1:]
    )
    read = [x for eqn in after for x in _jax.variables(eqn.invars)]
    passed = [var for var in dict.fromkeys([*read, *stacks]) if var not in later | fixed]
    added = sum(size_of(var.aval) for var in passed if var not in stacks)
    return passed if follows and 2 * added < returned else None
