"""Finds what a program does with the logits of a wide matmul."""

import dataclasses

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._facts.expansions import SMALL
from autoprec._jax import Atom, Eqn, Var, size_of
from autoprec._passes.fragments import may_hold
from autoprec._passes.loss_head.cuts import is_linear
from autoprec._passes.program import Program, site_of
from autoprec._policy import safety

MIN_CLASSES = 1024
MIN_LOGITS = 2**24

ESCAPES = (
    "its logits are returned by the block, or by a loop, a branch or a custom derivative in it, "
    "and only a loss beside them is chunked"
)


@dataclasses.dataclass
class Head:
    """A wide matmul, and all that reads its result.

    Attributes:
        dot: The matmul.
        eqns: The ops that make and read its logits, and those that lead on to a sum or a mean.
        whole: The values that derive from the logits and are about as large.
        obstacle: Why it cannot be chunked, or nothing.
        is_scored: Whether a loss or a metric reads it, as opposed to a norm or a next layer.
        is_layer: Whether a matmul reads it whole.
    """

    dot: Eqn
    eqns: list[Eqn]
    whole: set[Var]
    obstacle: str
    is_scored: bool = False
    is_layer: bool = False

    def is_large(self, atom: Atom) -> bool:
        return size_of(atom.aval) * SMALL > size_of(self.dot.outvars[0].aval)

    def selections(self, held: set[Var]) -> set[Var]:
        """Returns the small values that may equal one of the whole ones that are `held`."""
        found = {*self.dot.outvars, *held}
        derived = {var for eqn in self.eqns for var in eqn.outvars}
        for eqn in self.eqns:
            averages = safety.has(eqn, safety.SUMS | safety.MULTIPLIES)
            operands = list(filter(_is_float, derived.intersection(_jax.variables(eqn.invars))))
            if not averages and operands and found.issuperset(operands):
                found.update(filter(_is_float, eqn.outvars))
        return found - self.whole


def is_wide(program: Program, eqn: Eqn, factor: int) -> bool:
    """Returns whether an op is a dot with many classes, this many times as many as features."""
    if eqn.primitive.name != "dot_general" or not summaries.is_product(eqn):
        return False
    m, features, n = summaries.dot_sizes(eqn)
    weights = [
        size for size, x in zip((m, n), eqn.invars, strict=True) if not program.past(x).activation
    ]
    if summaries.is_batched(eqn) and len(weights) != 1:  # Attention's scores, and no logits.
        return False
    classes = max(weights or (m, n))
    return classes >= max(MIN_CLASSES, factor * features) and not site_of(eqn).handled


def follow(program: Program, dot: Eqn) -> Head:
    """Returns the head of a wide matmul, as far as it can be followed."""
    head = Head(dot, [dot], set(dot.outvars), obstacle(dot))
    derived, outside, traits = set(dot.outvars), dict[Var, str](), 0
    smooth, ends = set(dot.outvars), list[Var]()
    for eqn in program.eqns[program.order[dot] + 1 :]:
        operands = _jax.variables(eqn.invars)
        via = next((outside[x] for x in operands if x in outside), "") if outside else ""
        if not via and derived.isdisjoint(operands):
            continue
        reads_whole = not head.whole.isdisjoint(operands)
        if via or not _follows(head, eqn, derived):
            reader = "a matmul" if summaries.is_product(eqn) else eqn.primitive.name
            if reads_whole:
                back = f"what {via} makes of its logits comes back to them"
                head.obstacle = head.obstacle or (
                    back if via else f"{reader} needs its logits whole"
                )
                head.is_layer = reader == "a matmul" and not via
                return head
            outside.update(dict.fromkeys(eqn.outvars, via or reader))
            continue
        head.eqns.append(eqn)
        derived.update(eqn.outvars)
        traits |= summaries.traits_of(eqn)
        if reads_whole:
            head.whole.update(filter(head.is_large, eqn.outvars))
            ends += eqn.outvars
        moving = [i for i, x in enumerate(eqn.invars) if isinstance(x, Var) and x in smooth]
        # The gradient of a mean can come from the forward pass, but not that of its logarithm.
        linear = is_linear(eqn, moving) and smooth.issuperset(derived.intersection(operands))
        if moving and (linear or any(eqn.invars[i].aval.shape for i in moving)):
            smooth.update(filter(_is_float, eqn.outvars))
            ends += [x for x in eqn.outvars if _is_float(x) and not x.aval.shape]
        if not all(map(head.is_large, eqn.outvars)):
            ranks = traits & (safety.RANKS | safety.ARGMAX)
            head.is_scored = bool(
                ranks or (traits & (safety.EXP | safety.POSITIVE) and traits & safety.LOG)
            )
            if head.is_scored and head.obstacle:
                return head
    head.eqns = _jax.needed(head.eqns, [*ends, *dot.outvars])
    returned = program.outputs[: len(program.outputs) - (program.held or 0)]
    if not head.is_scored or not head.whole.isdisjoint(_jax.variables(returned)):
        head.obstacle = head.obstacle or ESCAPES
    return head


def with_sides(program: Program, head: Head) -> list[Eqn]:
    """Returns a head's ops with those that are better done a chunk at a time too, in order.

    They make a one-hot or a teacher's logits, or the `arange` that indexes the rows.
    """
    eqns, teachers = set(head.eqns), set[Var]()
    around, compared = set[Var](), False
    for eqn in _jax.needed(program.eqns, [x for op in head.eqns for x in op.outvars]):
        operands = _jax.variables(eqn.invars)
        if is_wide(program, eqn, 2) and head.is_large(eqn.outvars[0]) and not obstacle(eqn):
            teachers.update(() if eqn in eqns else eqn.outvars)
        elif eqn not in eqns and may_hold(eqn) and any(x in teachers for x in operands):
            teachers.update(eqn.outvars)
        elif (eqn not in eqns and teachers.intersection(operands)) or around.intersection(operands):
            around.update(eqn.outvars)
        if not around.isdisjoint(operands) and not summaries.is_product(eqn):
            compared = compared or any(map(head.is_large, teachers.intersection(operands)))
    # What was made of a teacher's whole logits, such as a threshold, would not fit a chunk's.
    teachers = set() if compared else teachers
    # The rest of a large side is made in chunks only if no large array is needed to make it.
    light: set[Var] = set(teachers)
    for eqn in _jax.needed(program.eqns, [x for op in head.eqns[1:] for x in op.invars]):
        if may_hold(eqn) and safety.kind_of(eqn) != safety.REDUCTION:
            atoms = _jax.variables(eqn.invars)
            whole = any(map(head.is_large, eqn.outvars))
            integers = not any(map(_is_float, (*atoms, *eqn.outvars)))
            if all(x in light or not head.is_large(x) for x in atoms) and (whole or integers):
                light.update(eqn.outvars)
    read = (x for eqn in head.eqns[1:] for x in _jax.variables(eqn.invars))
    read = (x for x in read if x not in teachers or head.is_large(x))
    light.difference_update(var for eqn in eqns for var in eqn.outvars)
    eqns.update(program.behind([*read], light.__contains__, lambda x: not summaries.is_product(x)))
    return sorted(eqns, key=program.order.__getitem__)


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating)


def _follows(head: Head, eqn: Eqn, derived: set[Var]) -> bool:
    """Returns whether an op that reads a head's values can be part of it."""
    if may_hold(eqn):
        return True
    if site_of(eqn).handled:
        return False
    if eqn.primitive.name == _jax.CUSTOM_VJP:  # Such as t5x's cross-entropy.
        cheap = summaries.summarise(_jax.inlined(eqn.params["call_jaxpr"])).cheap
        return cheap and not eqn.effects and _jax.reverse_rule(eqn) is not None
    if eqn.primitive.name == "dot_general":  # Only a sum of products belongs.
        read = max(size_of(x.aval) for x in _jax.variables(eqn.invars) if x in derived)
        alike = len({*map(head.is_large, eqn.invars)}) == 1
        return alike and not head.is_large(eqn.outvars[0]) and size_of(eqn.outvars[0].aval) < read
    if safety.has(eqn, safety.ACROSS):  # One over an axis of `vmap` cannot be bound outside it.
        return {*eqn.params["axes"]} <= {*jax.sharding.get_abstract_mesh().manual_axes}
    return safety.has(eqn, safety.ALONG)


def obstacle(dot: Eqn) -> str:
    """Returns why a wide matmul cannot be chunked, whatever reads it."""
    site = site_of(dot)
    if not (site.policy.recompute and site.policy.chunk_logits):
        return f"the policy says {'chunk_logits' if site.policy.recompute else 'recompute'}=False"
    if not site.is_plain:
        return "it is inside a derivative: put autocast inside jax.grad, and outside custom rules"
    return "it is too small to gain" * (size_of(dot.outvars[0].aval) < MIN_LOGITS)
