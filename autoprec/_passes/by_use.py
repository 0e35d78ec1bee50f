"""Labels each matmul whose result is put to a use that cannot bear its rounding.

It changes no equation: the caster reads the labels. A matmul and its use may be in any two bodies.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autoprec import _jax
from autoprec._cast import by_use, decisions, marks
from autoprec._cast.op import Op
from autoprec._cast.region import Site, change
from autoprec._cast.values import Value
from autoprec._facts import regions, roundings, summaries
from autoprec._formats.matmul import Matmul
from autoprec._jax import AnyJaxpr, Eqn, Path, size_of
from autoprec._passes.program import Program
from autoprec._policy import safety, uses

Scopes = Mapping[Path, Sequence[str]]  # The scopes to add, by the path of an equation.


def widen(program: Program) -> Program:
    """Returns the program with its labels. Those of a body were given with its caller's."""
    site = program.site._replace(surveyed=True, feeds=None)
    if program.site.surveyed or not summaries.summarise(program.jaxpr).traits & safety.MULTIPLIES:
        return dataclasses.replace(program, site=site)
    mapped = max((past.mapped for past in program.pasts.values()), default=1)
    walker = roundings.Roundings(mapped)
    results = walker.results(program.jaxpr, [regions.new(x, x.aval) for x in program.inputs])
    unsafe = dict(walker.unsafe)
    if use := program.site.feeds:
        for shown, atom in zip(results, program.outputs, strict=True):
            unsafe |= dict.fromkeys(walker.needs(use, shown.products, size_of(atom.aval)), ())
    for product in walker.products.values():
        if not product.fed and is_last(product.path, site, mapped, len(walker.products) == 1):
            unsafe[product, uses.SHARP] = ()
    labels = collections.defaultdict(list)
    for (product, use), reader in unsafe.items():
        for path, label in labels_for(site, product.path, use, reader):
            labels[path].append(label)
    return dataclasses.replace(program, jaxpr=labelled(program.jaxpr, labels), site=site)


def labels_for(top: Site, path: Path, use: uses.Use, reader: Path) -> Iterator[tuple[Path, str]]:
    """Yields the labels that give a matmul what one use calls for, or else that use's hazard."""
    site, reading = _site_at(top, path), _site_at(top, reader)
    if reading.handled or site.handled is marks.DISABLED or not reading.policy.by_use:
        return
    if site.handled:
        format = site.handled.ran_in
    elif site.region.has_own_format:
        operands = [Value(None, x.aval) for x in path[-1].invars]
        format = decisions.matmul_format(Op.of(path[-1], operands, site))[2].ran_in
    else:
        yield path, _label("adapter" if use is uses.ADAPTER else "use", use)
        # A custom derivative has rules that make the same results again.
        calls = (i for i, eqn in enumerate(path, 1) if eqn.primitive.name in _jax.CUSTOM_RULES)
        yield from ((path[:i], _label("feeds", use)) for i in calls)
        return
    wide = ("", "f32", "bf16x6", *["bf16x3"] * (use.gets == uses.PASSES))
    if reader and use.gets in (uses.THROUGHOUT, uses.PASSES) and format not in wide:
        why = "a module rule or a block sets its format"
        reason = f"a {format} matmul {use.matmul}, and needs {use.gets}, but {why}"
        yield reader, marks.note("hazard", use.name, reason)


def labelled(closed: AnyJaxpr, labels: Scopes) -> AnyJaxpr:
    """Returns a jaxpr with more scopes on some equations, at any depth."""
    jaxpr = _jax.split_closed(closed)[0]
    inner: dict[Eqn, dict[Path, Sequence[str]]] = collections.defaultdict(dict)
    for path, scopes in labels.items():
        inner[path[0]][path[1:]] = scopes
    if inner.keys().isdisjoint(jaxpr.eqns):
        return closed
    eqns = [labelled_eqn(eqn, inner[eqn]) if eqn in inner else eqn for eqn in jaxpr.eqns]
    return _jax.with_eqns(closed, eqns)


def labelled_eqn(eqn: Eqn, labels: Scopes) -> Eqn:
    """Returns an equation with its own scopes, at the empty path, and those inside it."""
    inside = tuple((path, tuple(scopes)) for path, scopes in labels.items() if path)
    if inside:
        key = tuple((path, tuple(map(id, scopes))) for path, scopes in inside)
        body = functools.partial(_jax.cached_on, key=key, fn=lambda x: labelled(x, dict(inside)))
        eqn = eqn.replace(params=_jax.map_call(eqn.params, body, lambda rule, _: rule))
    return functools.reduce(marks.scoped, labels.get((), ()), eqn)


@functools.cache
def _label(field: str, use: uses.Use) -> Any:
    return change(use.name, **{field: use})


def _site_at(top: Site, path: Path) -> Site:
    return top.descend([entry for eqn in path for entry in eqn.source_info.name_stack.stack])


def is_last(path: Path, top: Site, mapped: int, alone: bool) -> bool:
    """Returns whether a matmul that feeds no other is neither a gradient's nor a first trial."""
    site, matmul = _site_at(top, path), Matmul.of(path[-1])
    derived = site.differentiated or site.custom_rule
    return not derived and not by_use.is_trial(matmul, mapped, alone=alone)
