"""Unpacks a quantised weight again in the backward pass, which would otherwise save it in 16 bits.

An unpacking is known by its sizes: ops with no matmul, from integers or 8-bit floats that take
fewer bytes than their result would.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from autoprec import _jax
from autoprec._cast.late import unpacking_late
from autoprec._cast.values import cast
from autoprec._facts import summaries
from autoprec._jax import Array, Atom, Eqn, Var, dtype_of, size_of
from autoprec._passes import fragments, handing, opening
from autoprec._passes.fragments import Fragment
from autoprec._passes.program import Program, copied, named_jit, replacement_p, site_of
from autoprec._passes.recompute import chains
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE

_WHY = "the backward pass unpacks a quantised operand again, rather than saving it in 16 bits"
_LEAST = 2**12  # Elements of a weight.
_BYTES = 1.5  # What each may take in its stored form.
_DEPTH = 64


def sink(program: Program) -> Program:
    """Returns the program with each call unpacking its own weights."""
    unpacking, changed = _unpackings(program), {}
    for eqn in program.eqns:
        if not summaries.traits_of(eqn) & safety.MULTIPLIES:
            continue
        site, is_call = site_of(eqn), _jax.jit_body(eqn) or _jax.can_rebind(eqn)
        if site.checkpointed and chains.recomputes(program.site):  # One that has been opened.
            ops = [op for op in unpacking(*eqn.invars) if not site_of(op).checkpointed]
            copies = copied([*ops, eqn], [var for op in ops for var in op.outvars])[0]
            if ops and not _jax.mapped_axes(eqn):
                changed[eqn] = [op.replace(source_info=eqn.source_info) for op in copies]
        elif is_call and chains.recomputes(site) and not _jax.mapped_axes(eqn):
            carried = {body.operands[i] for body in _jax.to_run(eqn) for i in body.carries}
            recipes = {
                i: fragments.cut(program, ops, [atom]).written
                for i, atom in enumerate(eqn.invars)
                if i not in carried and eqn.primitive.name != "while" and (ops := unpacking(atom))
            }
            if recipes:
                changed[eqn] = handing.made_inside(eqn, recipes)
    if not changed:
        return program
    eqns = [new for eqn in program.eqns for new in changed.get(eqn, [eqn])]
    return opening.open_calls(program.with_eqns(eqns))


def repeat(program: Program) -> Program:
    """Returns the program with each matmul of an unpacked operand saving what is stored."""
    unpacking, changed = _unpackings(program), {}
    for eqn in filter(summaries.is_product, program.eqns):
        ops = unpacking(*eqn.invars[:2])
        if ops and chains.recomputes(site_of(eqn)) and program.matmul(eqn)[1]:
            found = fragments.cut(program, [*ops, eqn], eqn.outvars)
            scope, stores = found.scope("unpack_again", _WHY), chains.result_dtype(program, eqn)
            changed[eqn] = found.replaced(eqn.outvars, scope, _checkpointed(found), stores)
    return program.with_changed(changed)


@_jax.cache
def _checkpointed(fragment: Fragment) -> Callable[..., list[Any]]:
    *_, dot = fragment.jaxpr.eqns
    inputs = fragment.jaxpr.invars
    other = next((inputs.index(x) for x in _jax.variables(dot.invars) if x in inputs), 0)

    def multiply(*arrays: Array) -> list[Any]:
        return _jax.evaluate(fragment.jaxpr, arrays, lambda eqn, args: fragment.bind(eqn, *args))

    def run(*arrays: Array) -> list[Any]:
        reads = zip(arrays, fragments.operand_dtypes(fragment), strict=True)
        narrow = [x if dtype is None else cast(x, dtype) for x, dtype in reads]
        return unpacking_late(multiply, narrow, other)

    return named_jit(run, "unpack_again")


def _unpackings(program: Program) -> Callable[..., list[Eqn]]:
    """Returns the function from some values to the ops, in order, that unpack any of them."""

    @functools.cache
    def smallest(var: Var, depth: int) -> frozenset[Var]:
        """The values, on the way to `var`, that it can be made from for the fewest bytes."""
        own, eqn = frozenset([var]), program.maker(var)
        if eqn is None or not depth or not _can_repeat(eqn):
            return own
        operands = _jax.variables(eqn.invars)
        earlier = frozenset[Var]().union(*(smallest(x, depth - 1) for x in operands))
        return earlier if _bytes(earlier) <= _bytes(own) else own

    def unpacking(atom: Atom) -> list[Eqn]:
        size = size_of(atom.aval)
        if size < _LEAST or dtype_of(atom.aval) not in CASTABLE or program.past(atom).activation:
            return []
        stored = smallest(atom, _DEPTH)
        packed = _bytes(filter(_is_packed, stored))
        if packed * 8 < size or _bytes(stored) > _BYTES * size:
            return []
        return program.behind([atom], lambda var: var not in stored)

    return lambda *atoms: sorted(
        {op for x in atoms for op in unpacking(x)}, key=program.order.__getitem__
    )


def _can_repeat(eqn: Eqn) -> bool:
    """Whether an op is neither costly nor random, and stays on its device."""
    ops = [eqn, *(op for body in _jax.bodies(eqn) for op in _jax.walk(body))]
    names = (_jax.JIT, *_jax.CUSTOM_RULES, "bitcast_convert_type", "iota", "reduce_precision")

    def is_simple(op: Eqn) -> bool:
        known = safety.kind_of(op) in safety.CHEAP_KINDS or op.primitive.name in names
        return known and not safety.has(op, safety.GATHERS)

    own = eqn.primitive is not replacement_p and not eqn.effects
    return own and all(map(is_simple, ops))


def _is_packed(var: Var) -> bool:
    dtype: Any = dtype_of(var.aval)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return jnp.issubdtype(dtype, jnp.integer) or (is_float and dtype.itemsize == 1)


def _bytes(variables: Iterable[Var]) -> int:
    return sum(size_of(x.aval) * getattr(dtype_of(x.aval), "itemsize", 8) for x in variables)
