"""Inlines the calls that would hide part of a pattern, and gives every op its site.

A call that is a mere part of an expression is always opened. Any other stays closed, so that equal
layers share its trace, unless scores or logits go into it or come out.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoprec import _jax
from autoprec._cast.region import Change, Site, change
from autoprec._facts import summaries
from autoprec._facts.expansions import Expansions
from autoprec._facts.pasts import Pasts, of_array
from autoprec._jax import AnyJaxpr, Array, Eqn, Var
from autoprec._passes import scans, sinking
from autoprec._passes.program import Placed, Program, site_of
from autoprec._policy import safety


def open_calls(program: Program) -> Program:
    """Returns the program with those calls opened, each op `Placed`, and every past known."""
    sites: dict[int, tuple[Any, Site]] = {}  # Ops in one scope share a name stack.

    def site_at(eqn: Eqn) -> Site:
        names = eqn.source_info.name_stack
        if id(names) not in sites:
            sites[id(names)] = names, program.site.descend(names.stack)
        return sites[id(names)][1]

    def expression(eqn: Eqn) -> AnyJaxpr | None:
        body = _jax.jit_body(eqn)
        if body and not (_is_expression(body) or eqn.params["name"] == sinking.MASK):
            return None
        body = body or _jax.as_classic(eqn)
        return body if body and not site_at(eqn).handled else None

    jaxpr = _jax.inlined(program.jaxpr, expression, lines=True)
    while crossed := {e for e in _crossed(jaxpr) if not site_at(e).handled and _opened(e)}:
        # `inlined` makes new equations, so these are known by their parameters.
        wanted = {id(eqn.params) for eqn in crossed}

        def opens(eqn: Eqn, wanted: set[int] = wanted) -> AnyJaxpr | None:
            if id(eqn.params) not in wanted or site_at(eqn).handled:
                return expression(eqn)
            if eqn.primitive.name == _jax.CHECKPOINT:
                scope = change("checkpoint", checkpointed=True)
                scope.opened = eqn  # type: ignore[attr-defined]
                eqn.source_info.name_stack = eqn.source_info.name_stack.extend(scope)
            return _opened(eqn)

        jaxpr = _jax.inlined(jaxpr, opens, lines=True)
    jaxpr = sinking.sink_masks(jaxpr, lambda eqn: site_at(eqn).handled)
    for eqn in jaxpr.eqns:
        eqn.source_info = Placed(eqn, site_at(eqn))
    opened = dataclasses.replace(program, jaxpr=jaxpr)
    given = {var: of_array(x) for var, x in opened.constants.items()}
    given |= {var: program.pasts[var] for var in program.inputs}
    ops = _jax.closed_jaxpr({}, list(given), opened.outputs, opened.eqns)
    return dataclasses.replace(opened, pasts=Pasts().facts(ops, list(given.values())))


def close_checkpoints(program: Program) -> Program:
    """Returns the program with what is left of each opened checkpoint in a checkpoint again."""
    if not any(site_of(eqn).checkpointed and _checkpoint_of(eqn) for eqn in program.eqns):
        return program
    eqns, outputs = [], set(_jax.variables(program.outputs))
    for _, run in itertools.groupby(program.eqns, lambda eqn: id(_checkpoint_of(eqn))):
        group = list(run)
        eqns += [_closed(program, group, outputs)] if _checkpoint_of(group[0]) else group
    return program.with_eqns(eqns)


def _is_expression(body: AnyJaxpr) -> bool:
    summary = summaries.summarise(body)
    return summary.cheap or (summary.flat and not summary.plain and _jax.is_library(body))


def _crossed(jaxpr: AnyJaxpr) -> list[Eqn]:
    """Returns the calls and labels of several arrays that take or return scores or logits."""
    found = [
        eqn
        for eqn in jaxpr.eqns
        if safety.kind_of(eqn) == safety.CALL or (safety.has(eqn, safety.PLACES) and eqn.invars[1:])
    ]
    found = [eqn for eqn in found if eqn.primitive.name not in _jax.CUSTOM_RULES]
    if not found:
        return []
    sizes = Expansions().facts(jaxpr, [0] * len(jaxpr.in_avals))
    return [e for e in found if any(sizes[x] for x in _jax.variables([*e.invars, *e.outvars]))]


def _opened(eqn: Eqn) -> AnyJaxpr | None:
    """Returns a program that does what a call does, with its ops in the open, if there is one."""
    name, avals = eqn.primitive.name, [x.aval for x in eqn.invars]
    if name == _jax.CHECKPOINT:
        return None if eqn.effects or eqn.params["differentiated"] else eqn.params["jaxpr"]
    if safety.has(eqn, safety.PLACES):
        return _jax.trace(functools.partial(_one_by_one, eqn), avals)
    if name == "scan" and not eqn.effects:
        return scans.opened(eqn)
    return _jax.jit_body(eqn)


def _one_by_one(eqn: Eqn, *arrays: Array) -> list[Any]:
    """A barrier or a `device_put` has a value of each parameter for each of its operands."""
    return [
        _jax.bind(eqn, [x], **{key: each[i : i + 1] for key, each in eqn.params.items()})[0]
        for i, x in enumerate(arrays)
    ]


def _checkpoint_of(eqn: Eqn) -> Change | None:
    """Returns the scope of the outermost opened checkpoint around an op."""
    names = (entry.name for entry in eqn.source_info.name_stack.stack)
    return next((name for name in names if hasattr(name, "opened")), None)


def _closed(program: Program, group: Sequence[Eqn], outputs: set[Var]) -> Eqn:
    scope: Any = _checkpoint_of(group[0])
    inside = set(group)
    made = [var for eqn in group for var in eqn.outvars]
    results = [v for v in made if v in outputs or not inside.issuperset(program.readers[v])]
    read = (var for eqn in group for var in _jax.variables(eqn.invars))
    operands = [var for var in dict.fromkeys(read) if program.maker(var) not in inside]

    def within(eqn: Eqn) -> Eqn:
        info = eqn.source_info
        names = tuple(entry for entry in info.name_stack.stack if entry.name is not scope)
        return eqn.replace(source_info=_jax.SourceInfo(info.traceback, _jax.NameStack(names)))

    body = _jax.assemble(operands, results, list(map(within, group)))
    params = scope.opened.params
    params = params | {"jaxpr": body, "prevent_cse": bool(np.any(params["prevent_cse"]))}
    info = _jax.SourceInfo(group[0].source_info.traceback, _jax.NO_NAMES)
    call = scope.opened.replace(operands, results, params=params, source_info=info)
    call.source_info = Placed(call, program.site)
    return call
