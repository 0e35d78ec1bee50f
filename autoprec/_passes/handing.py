"""Hands a call what one of its operands is made from, so that its body makes that itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._facts import axes
from autoprec._facts.layouts import Span, axes_of, named
from autoprec._jax import AnyJaxpr, Array, Eqn, Some, Var
from autoprec._passes.program import named_jit, renamed


def made_inside(call: Eqn, recipes: Mapping[int, AnyJaxpr]) -> list[Eqn]:
    """Returns what stands for a call, given the ops that make some operands that no loop carries.

    A scan makes one row of a stack at a time.
    """
    bodies = _jax.to_run(call)
    stacks = {body.operands[i] for body in bodies for i in body.rows}
    read = [x for i, x in enumerate(call.invars) if i not in recipes]
    inputs = list(
        dict.fromkeys(_jax.variables([*read, *(v for x in recipes.values() for v in x.invars)]))
    )

    def run(*arrays: Array) -> list[Array]:
        env = dict(zip(inputs, arrays, strict=True))
        operands = [x.val if isinstance(x, _jax.Literal) else env.get(x) for x in call.invars]
        makers = {}
        for i, recipe in recipes.items():
            given = [env[x] for x in recipe.invars]
            operands[i], makers[i] = _by_step(recipe, given, stacked=i in stacks)

        def step(body: _jax.Body) -> Callable[..., tuple[list[Array], None]]:
            def results(args: Sequence[Any], *_: Any) -> tuple[list[Array], None]:
                pairs = zip(body.operands, args, strict=True)
                made = [makers[i](x) if i in makers else x for i, x in pairs]
                return _jax.evaluate(body.jaxpr, made), None

            return results

        if _jax.jit_body(call):
            return named_jit(lambda *xs: step(bodies[0])(xs)[0], call.params["name"])(*operands)
        return _jax.rebind(call, list(map(step, bodies)), operands)[0]

    return in_place_of(
        call, _jax.split_closed(_jax.trace(run, [x.aval for x in inputs]))[0], inputs
    )


def in_place_of(eqn: Eqn, traced: AnyJaxpr, inputs: Sequence[Var]) -> list[Eqn]:
    """Returns the ops of a program of some variables, which gives the results of `eqn`."""
    names = dict(zip([*traced.invars, *traced.outvars], [*inputs, *eqn.outvars], strict=True))
    return [
        renamed(x, names).replace(source_info=eqn.source_info, ctx=eqn.ctx) for x in traced.eqns
    ]


def _by_step(
    recipe: AnyJaxpr, arrays: Sequence[Array], *, stacked: bool
) -> tuple[Some, Callable[[Some], Array]]:
    """Returns what a call needs for a recipe, and what makes one row, or all, from that."""
    if not stacked:
        return dict(enumerate(arrays)), lambda xs: _jax.evaluate(recipe, list(xs.values()))[0]
    cut = (layout := named(recipe.outvars[0].aval.shape))[0]
    plan = axes.Plan(recipe, [(recipe.outvars[0], layout)], cut)
    sources, block = plan.prepare(arrays), dict.fromkeys(cut, Span(0, 1))
    moving = [i for i, (_, own) in enumerate(plan.sources) if axes_of(own)]

    def row(index: Array) -> Some:
        pieces = plan.take(sources, dict.fromkeys(cut, Span(index, 1)))
        return {i: pieces[i] for i in moving}

    def made(pieces: Some) -> Array:
        [weight] = plan.run(_jax.swapped(sources, pieces), block)
        return jnp.squeeze(weight, 0)

    return jax.vmap(row)(jnp.arange(cut[0].size)) if moving else {}, made
