"""Finds a dot, a softmax and a dot, and the ops that make their masks and biases."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import Atom, Eqn, Var, dtype_of, size_of
from autoprec._passes.attention import draws
from autoprec._passes.fragments import may_hold
from autoprec._passes.program import Program, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE


class Attention(NamedTuple):
    """What may be an attention.

    Attributes:
        eqns: Its ops, in order. The last is its second dot, or a late division by the sum.
        scores: Its first dot, if that can be reached.
        sides: The values that its masks and biases are made of.
        obstacle: Why it must stay as it is written, or nothing.
    """

    eqns: list[Eqn]
    scores: Eqn | None
    sides: set[Var]
    obstacle: str


def candidates(program: Program) -> Iterator[tuple[Eqn, Eqn, Var]]:
    """Yields each op that may end an attention, with its second dot and its weights."""
    exponential: dict[Var, bool] = {}  # With whether the exponential may lie behind a matmul.
    mixes: dict[Var, list[tuple[Eqn, Var]]] = {}  # By such a dot's result, however moved.
    for eqn in program.eqns:
        operands = _jax.variables(eqn.invars)
        read = sorted((x for x in operands if x in exponential), key=exponential.__getitem__)
        if summaries.is_product(eqn):
            if read and eqn.primitive.name == "dot_general" and not site_of(eqn).handled:
                mixes[eqn.outvars[0]] = [(eqn, weights) for weights in read]
                yield from ((eqn, eqn, weights) for weights in read)
            continue
        traits = summaries.traits_of(eqn)
        if traits & safety.EXP or read:
            far = traits & safety.MULTIPLIES or (not traits & safety.EXP and exponential[read[0]])
            exponential.update(dict.fromkeys(eqn.outvars, bool(far)))
        found = next((mixes[x] for x in operands if x in mixes), []) if mixes else []
        if found and _moves(eqn):
            mixes[eqn.outvars[0]] = found
        elif found and eqn.primitive.name in ("div", "mul") and not site_of(eqn).handled:
            yield from ((eqn, *mix) for mix in found)


def find(program: Program, last: Eqn, mix: Eqn, weights: Var) -> Attention | None:
    """Returns the attention that ends in `last`, if there is one."""
    before = _behind(program, weights)
    dots = [x for x in before if x.primitive.name == "dot_general" and summaries.is_product(x)]
    if not dots or site_of(last).differentiated:
        reason = "its scores come from a call, or through an op, that autocast cannot look into"
        if site_of(last).differentiated:
            reason = "the autocast block is around jax.grad or jax.jvp, not inside it"
        elif not program.past(weights).activation:
            return None
        summed, batch = (len(dims[0]) for dims in mix.params["dimension_numbers"])
        # A router has one row of weights for each set of values.
        if last is not mix or not 0 < batch < min(x.aval.ndim for x in mix.invars) - summed:
            return None
        return Attention([*before, mix], None, set(), reason)

    def rank(dot: Eqn) -> tuple[bool, bool, int]:
        as_large = size_of(dot.outvars[0].aval) == size_of(weights.aval)
        return all(program.past(x).activation for x in dot.invars), as_large, program.order[dot]

    first = max(dots, key=rank)  # Any other, such as that of relative positions, is a bias.
    later, derived, outside = [first], set(first.outvars), set[Var]()
    for eqn in program.eqns[program.order[first] + 1 : program.order[last] + 1]:
        operands = _jax.variables(eqn.invars)
        if not derived.isdisjoint(operands) and (eqn is mix or may_hold(eqn)):
            later.append(eqn)
            derived.update(eqn.outvars)
        elif not derived.isdisjoint(operands) or not outside.isdisjoint(operands):
            outside.update(eqn.outvars)
    if later[-1] is not last or (last is not mix and {*_jax.variables(last.invars)} - derived):
        return None
    later = _jax.needed(later, last.outvars)

    def is_light(var: Var) -> bool:
        return var not in derived and _is_light(program, program.maker(var), size_of(weights.aval))

    meeting = [eqn for eqn in later[1:] if eqn is not mix]
    light = program.behind([x for eqn in meeting for x in eqn.invars], is_light)
    sides = {x for eqn in (*meeting, *light) for x in _jax.variables(eqn.invars)} - derived
    eqns = {*later, *light}
    for atom in (*first.invars, mix.invars[mix.invars[0] is weights]):
        eqns.update(_repeats(program, atom))
    # Weights that are merely returned may be dropped. Those that another layer reads are needed.
    others = (op for eqn in later[:-1] for x in eqn.outvars for op in program.readers[x])
    needed = any(op not in eqns and op in program.before_matmuls for op in others)
    # What was made of the whole scores, such as a threshold, would not fit a block's.
    whole = (needed and site_of(last).policy.attention == "auto") or not outside.isdisjoint(sides)
    obstacle = "another op reads its scores or weights whole" * whole
    return Attention(sorted(eqns, key=program.order.__getitem__), first, sides, obstacle)


def is_hidden(program: Program, call: Eqn) -> bool:
    """Returns whether a call that stays closed holds the second dot of an attention."""
    if safety.kind_of(call) != safety.CALL or not summaries.traits_of(call) & safety.MULTIPLIES:
        return False
    for var in _jax.variables(call.invars) if not site_of(call).handled else ():
        before = _behind(program, var)
        dots = [summaries.dot_sizes(x) for x in before if summaries.is_batched(x)]
        readers = [x for eqn in before for made in eqn.outvars for x in program.readers[made]]
        if any(1 < k < min(m, n) for m, k, n in dots) and normalises(readers):
            return True
    return False


def normalises(eqns: Sequence[Eqn]) -> bool:
    """Returns whether something sums exponentials, as a softmax does and an activation does not."""
    exponentials: set[Var] = set()
    for eqn in eqns:
        name, reads = eqn.primitive.name, not exponentials.isdisjoint(_jax.variables(eqn.invars))
        inner = (normalises(_jax.inlined(body).eqns) for body in _jax.bodies(eqn))
        if (reads and name == "reduce_sum") or any(inner):
            return True
        if name == "exp" or (reads and (_moves(eqn) or name in ("select_n", "mul"))):
            exponentials.update(eqn.outvars)
    return False


def holds_bits(program: Program, inputs: Sequence[Var], weights: Var) -> bool:
    """Returns whether an attention with these inputs draws random bits for all its weights."""
    return any(map(draws.is_held, program.behind(inputs, _is_like(weights), may_hold)))


def _is_like(weights: Var) -> Callable[[Var], bool]:
    """Returns the test of whether a value is about as large as the weights."""
    return lambda var: size_of(var.aval) >= size_of(weights.aval) // 64


def _behind(program: Program, weights: Var) -> list[Eqn]:
    """Returns the ops that lead to the weights and are about as large, up to a matmul."""

    def is_large(var: Var) -> bool:
        return dtype_of(var.aval) in CASTABLE and _is_like(weights)(var)

    return program.behind([weights], is_large, may_hold)


def _moves(eqn: Eqn) -> bool:
    """Returns whether an op merely rearranges, labels or casts one array."""
    moves = safety.has(eqn, safety.RESHAPES | safety.LABEL) or safety.kind_of(eqn) == safety.CAST
    return moves and len(eqn.invars) == 1


def _repeats(program: Program, atom: Atom) -> Sequence[Eqn]:
    """Returns the moves between a value and an array that it repeats, as for a group of heads."""
    moves = []
    while (eqn := program.maker(atom)) and _moves(eqn) and may_hold(eqn):
        if dtype_of(eqn.invars[0].aval) not in CASTABLE:
            break
        moves.append(eqn)
        atom = eqn.invars[0]
    return [eqn for eqn in moves if size_of(eqn.outvars[0].aval) > size_of(atom.aval)]


def _is_light(program: Program, eqn: Eqn, scores: int) -> bool:
    """Returns whether an op of a mask or a bias is better done a block at a time."""
    if eqn is None or not may_hold(eqn):
        return eqn is not None and not site_of(eqn).handled and draws.is_draw(eqn)

    def is_heavy(x: Var) -> bool:
        unspread = _jax.origin(program.makers, x, _moves)
        if size_of(unspread.aval) < size_of(eqn.outvars[0].aval) and eqn.invars[1:]:
            return False  # Such as a bias that the batch shares, where it meets a padding mask.
        return program.past(x).activation or (not program.maker(x) and size_of(x.aval) >= scores)

    floats = (x for x in _jax.variables(eqn.invars) if dtype_of(x.aval) in CASTABLE)
    return _moves(eqn) or not any(map(is_heavy, floats))
