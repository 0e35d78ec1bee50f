"""The pass: decides how each attention runs, and says why."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.region import Site
from autoprec._cast.values import cast, pinned
from autoprec._facts import axes
from autoprec._formats.matmul import is_plain
from autoprec._formats.unscaled import Unscaled, with_scaled_gradient
from autoprec._jax import AnyJaxpr, Array, Eqn
from autoprec._passes import fragments
from autoprec._passes.attention import choice, draws, finding, gates, routes, softmax
from autoprec._passes.attention.roles import Roles, with_own_operands
from autoprec._passes.program import Program, named_jit, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._policy.policy import Policy

_HELD = ". Its random bits are held whole: their generator cannot make a block's alone"
_DUPLICATE = marks.note("duplicate", "attention", "")


class _Fused(NamedTuple):
    """Plain JAX from an attention's inputs to its result, in `dtype`, and what `explain` says."""

    run: Callable[..., Sequence[Any]]
    dtype: np.dtype
    reason: str


class _Known:
    """An array that the program closes over, such as a NumPy mask. It is compared by value."""

    def __init__(self, array: Array) -> None:
        self.array = np.array(array)

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Known) and np.array_equal(self.array, other.array)


def fuse(program: Program) -> Program:
    """Returns the program with its attention fused.

    If something else reads the weights too, the ops that it needs stay, and a report says so.
    """
    changed: dict[_jax.Eqn, _jax.Eqn] = {}
    for call in program.eqns:
        if finding.is_hidden(program, call) and _wanted(site_of(call)):
            why = f"its scores go into a {call.primitive.name} that autocast cannot open"
            note = marks.note("declined", "attention", _written(site_of(call).policy, why))
            changed[call] = marks.scoped(call, note)
    for last, mix, weights in finding.candidates(program):
        site = site_of(last)
        is_open = _wanted(site) and mix not in changed and last not in changed
        if not is_open or not (found := finding.find(program, last, mix, weights)):
            continue
        after = _jax.downstream(found.eqns, mix.outvars)
        if not finding.normalises([x for x in found.eqns if after.isdisjoint(x.outvars)]):
            continue
        if found.scores is None:
            plan: _Fused | str | None = _written(site.policy, found.obstacle)
        else:
            cut = fragments.cut(program, found.eqns, last.outvars)
            sides = (x in found.sides and program.constants.get(x) for x in cut.written.invars)
            arrays = [None if x is False else _jax.known_array(x) for x in sides]
            known = tuple((i, _Known(x)) for i, x in enumerate(arrays) if x is not None)
            unscaled = isinstance(program.matmul(mix)[1], Unscaled)
            planned = cut.under_a_loss_scale() if unscaled else cut
            plan = _plan(planned, known, found.obstacle, site.policy)
            plan = _unscaled(plan) if unscaled else plan
        if isinstance(plan, _Fused):
            given = [x for x in cut.written.invars if x in found.sides]
            held = finding.holds_bits(program, given, weights)
            scope = cut.scope("attention", plan.reason + _HELD * held)
            changed[last] = cut.replaced(last.outvars, scope, plan.run, plan.dtype)
            changed[found.scores] = marks.scoped(found.scores, _DUPLICATE)
        elif plan:
            changed[last] = marks.scoped(last, marks.note("declined", "attention", plan))
    return program.with_changed(changed)


@_jax.cache
def _unscaled(plan: _Fused | str | None) -> _Fused | str | None:
    """Returns a plan in fp16 for gradients that no loss scale has touched."""
    if not isinstance(plan, _Fused):
        return plan

    def wide(*arrays: Array) -> list[Any]:
        return [cast(x, F32) for x in plan.run(*arrays)]

    run = named_jit(functools.partial(with_scaled_gradient, wide), "attention")
    return _Fused(run, F32, plan.reason)


def _wanted(site: Site) -> bool:
    """A rule's tangents must stay linear. A `jax.grad` inside the block gets a reason instead."""
    policy = site.policy
    if site.custom_rule or not site.region.custom_rules:
        return False
    if (policy.compute, policy.attention) == ("f32", "cudnn") and site.region.origin:
        return False  # A module's rule for float32 overrules the block's wish for cuDNN.
    asked = policy.attention not in ("auto", "written")
    return asked or (policy.recompute and policy.compute != "f32")


def _written(policy: Policy, reason: str) -> str:
    if policy.attention == "cudnn":
        raise routes.refusal(reason)
    return 'the policy says attention="written"' if policy.attention == "written" else reason


@_jax.cache
def _plan(
    fragment: fragments.Fragment,
    constants: Sequence[tuple[int, _Known]],
    obstacle: str,
    policy: Policy,
) -> _Fused | str | None:
    """Returns what becomes of an attention, or why it stays as written; None if it is none."""
    if policy.attention == "written" or not axes.has_static_shapes(fragment.jaxpr):
        return _written(policy, "its shapes are symbolic or empty")
    jaxpr = _jax.split_closed(_jax.inlined(fragment.jaxpr, _spelt_out))[0]
    jaxpr = draws.on_key_data(jaxpr)
    fragment = fragment.with_jaxpr(jaxpr)
    reads = fragments.operand_dtypes(fragment)
    jaxpr, sources = with_own_operands(jaxpr)
    fragment = fragment.with_jaxpr(jaxpr, sources)
    matmuls = [fragment.matmul(eqn) for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"]
    values = dict(constants)
    known = {
        var: values[i].array for var, i in zip(jaxpr.invars, sources, strict=True) if i in values
    }
    inputs = [var for var in jaxpr.invars if var not in known]
    closed = _jax.closed_jaxpr(known, inputs, jaxpr.outvars, jaxpr.eqns)
    roles = Roles(closed, functools.partial(fragment.bind, wide=True))
    if not roles.keys or not roles.rows:
        if 1 in matmuls[0][0].dot_sizes()[::2]:
            return "it has a single query, as in decoding"
        if not matmuls[1][0].is_batched or 1 in matmuls[1][0].dot_sizes():
            return None  # A router, or the like.
        return _written(policy, "another matmul lies between its scores and its values")
    if reason := obstacle or _obstacle(roles, [format for _, format, _ in matmuls]):
        return _written(policy, reason)
    found, gated = softmax.read(roles), None
    if found.gates and not found.obstacle:
        gated = functools.partial(gates.apply, roles, found.gates)
        roles = Roles(gates.without(closed, found.gates), roles.bind)
        found = softmax.read(roles)
    chosen = choice.choose(roles, found, matmuls, policy.attention)
    if isinstance(chosen, str):
        return chosen

    def run(*arrays: Array) -> list[Any]:
        # The backward pass saves these, so what only matmuls read is cast first.
        given = [
            x if read is None else cast(x, read) for x, read in zip(arrays, reads, strict=True)
        ]
        xs = [draws.data_of(given[i]) for i in sources if i not in values]
        [out] = routes.attend(chosen.route, xs)
        return [pinned(gated(xs, out) if gated else out)]

    return _Fused(named_jit(run, "attention"), chosen.dtype, chosen.reason)


def _obstacle(roles: Roles, formats: Sequence[Any]) -> str:
    """Returns why no route can take an attention, or nothing."""
    if all(map(roles.derived, roles.second.invars)):
        return "its values depend on its scores"
    if roles.queries is None:
        axis = max(roles.rows, key=lambda axis: axis.size)
        eqn = (roles.flow.mixed.get(axis) or roles.flow.reduced[axis])[0]
        return f"its {eqn.primitive.name} mixes the rows of different queries"
    for format in filter(None, formats):
        if format.operand_dtype != F32 and not is_plain(format):
            return f"its matmuls run in {format.name}, whose scales span the whole of the scores"
    for var, layout in roles.flow.layouts.items():
        spec: Any = var.aval.sharding.spec  # type: ignore[attr-defined]
        cut = [
            x for x, dim in zip(spec, layout, strict=False) if {roles.queries, *roles.keys} & {*dim}
        ]
        if any(cut) or spec.unreduced or spec.reduced:
            return "its queries or keys are sharded along the sequence"
    return ""


def _spelt_out(eqn: Eqn) -> AnyJaxpr | None:
    return draws.counted(eqn) or _softmax_body(eqn)


def _softmax_body(eqn: Eqn) -> AnyJaxpr | None:
    """JAX's softmax may have a rule of its own, which is its derivative less that of the shift.

    That of a maximum is NaN wherever XLA computes the scores twice, and rounds them differently.
    """
    body = eqn.params["call_jaxpr"] if eqn.primitive.name == _jax.CUSTOM_JVP else None
    if body is None or not _jax.is_library(body) or not finding.normalises([eqn]):
        return _jax.jit_body(eqn)

    def apply(op: Eqn, arrays: list[Array]) -> list[Array]:
        results = _jax.bind(op, arrays)
        return lax.stop_gradient(results) if safety.has(op, safety.EXTREME) else results

    return _jax.trace(lambda *xs: _jax.evaluate(_jax.inlined(body), xs, apply), body.in_avals)
