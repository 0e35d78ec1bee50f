"""Finds a dot, a softmax and a dot on the tape, and cuts out the window that holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoprec import _jax
from autoprec._cast.values import CASTABLE, Value, size_of
from autoprec._rewrites.attention.softmax import MOVES
from autoprec._rewrites.tape import Step, Tape
from autoprec._rewrites.window import Cut, Window, cut

# How many steps may lie between the second dot and the exponential, and between that and the first.
_AFTER, _BEFORE = 12, 48
_MOVES = MOVES | {"convert_element_type"}


class Known:
    """An array that the program closes over, such as a NumPy mask. It is compared by value."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(array)

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and np.array_equal(self.array, other.array)


@dataclasses.dataclass(frozen=True)
class Attention(Window):
    """A window with the values of its constant inputs, and any reason to leave it as it is."""

    known: tuple[tuple[int, Known], ...] = ()
    obstacle: str = ""


def find(tape: Tape, step: Step) -> Cut | None:
    """Returns the attention that ends in `step`: its second dot, or a late division by the sum."""
    mix = step if step.is_matmul else _dot_divided(tape, step)
    if mix is None or mix.eqn.primitive.name != "dot_general":
        return None
    policy = step.site.policy
    if (policy.compute, policy.attention) == ("f32", "cudnn") and step.site.region.origin:
        return None  # A module's rule for float32 overrules the block's wish for cuDNN.
    for weights, values in mix.operands, mix.operands[::-1]:
        if any("exp" in x.names for x in _behind(tape, weights, _AFTER)):
            return _cut(tape, step, mix, weights, values)
    return None


def _cut(tape: Tape, step: Step, mix: Step, weights: Value, values: Value) -> Cut | None:
    def found(inside: set[Value], sides: set[Value], obstacle: str) -> Cut:
        plain = cut(tape, step, lambda value: value not in inside)
        arrays = ((i, _jax.known_array(x.data)) for i, x in enumerate(plain.sources) if x in sides)
        known = tuple((i, Known(array)) for i, array in arrays if array is not None)
        fields = (getattr(plain.window, field.name) for field in dataclasses.fields(Window))
        return plain._replace(window=Attention(*fields, known=known, obstacle=obstacle))  # type: ignore[misc]

    before = _behind(tape, weights, _AFTER + _BEFORE)
    dots = [x for x in before if x.eqn.primitive.name == "dot_general"]
    if not dots or step.site.differentiated:
        reason = "its scores come from a call, or through an op, that autocast cannot look into"
        if step.site.differentiated:
            reason = "the autocast block is around jax.grad or jax.jvp, not inside it"
        elif not weights.past.activation:
            return None
        summed, batch = (len(dims[0]) for dims in mix.eqn.params["dimension_numbers"])
        # A router has one row of weights for each set of values.
        if step is not mix or not 0 < batch < min(x.aval.ndim for x in mix.operands) - summed:
            return None
        return found({v for x in before if not x.is_matmul for v in x.results}, set(), reason)
    # Any other dot, such as that of relative positions, is a bias.
    first = max(dots, key=lambda x: (all(v.past.activation for v in x.operands), x.number))
    later, derived = [], set(first.results)
    for x in tape.after(first.results[0]):
        if (x is mix or not x.is_matmul) and not derived.isdisjoint(x.operands):
            later.append(x)
            derived.update(x.results)
    if step is not mix and not derived.issuperset(step.operands):
        return None

    inside, sides = set(derived), set()
    for value in (*first.operands, values):
        inside.update(_repeats(tape, value))
    pending = [value for x in later if x is not mix for value in x.operands if value not in derived]
    while pending:
        if (value := pending.pop()) not in sides:
            sides.add(value)
            if (maker := tape.maker(value)) and _is_light(tape, maker, size_of(weights.aval)):
                inside.add(value)
                pending += maker.operands
    # What was made of this copy of the scores, such as a threshold, would not fit another.
    read = first.results[0] in tape.spent
    if step is not mix:  # The second dot has read it.
        read = any(value.past.activation for value in sides - inside)
    return found(inside, sides, "another op reads its scores or weights whole" * read)


def _behind(tape: Tape, value: Value, reach: int) -> list[Step]:
    """Returns the steps on the way to `value` whose results are about as large, up to a matmul."""
    found: dict[Step, None] = {}
    values, least = [value], size_of(value.aval) // 64
    for _ in range(reach):
        large = (v for v in values if size_of(v.aval) >= least)
        steps = (tape.maker(v) for v in large if v.dtype in CASTABLE and v not in tape.fused)
        new = dict.fromkeys(step for step in steps if step and step not in found)
        if not new:
            break
        found |= new
        values = [v for step in new if step.is_cheap for v in step.operands]
    return list(found)


def _moves(tape: Tape, value: Value) -> list[Value]:
    """Returns `value`, and each value before it that it merely rearranges."""
    chain = [value]
    while (step := tape.maker(chain[-1])) and step.names <= _MOVES and len(step.operands) == 1:
        if step.operands[0].dtype not in CASTABLE:
            break
        chain.append(step.operands[0])
    return chain


def _dot_divided(tape: Tape, step: Step) -> Step | None:
    if step.names.isdisjoint(("div", "mul")) or len(step.operands) != 2:
        return None
    origins = (_moves(tape, value)[-1] for value in step.operands)
    makers = (tape.maker(value) for value in origins if value not in tape.fused)
    return next((maker for maker in makers if maker and maker.is_matmul), None)


def _repeats(tape: Tape, value: Value) -> Sequence[Value]:
    """Returns the copies between `value` and an array that it repeats, as for a group of heads."""
    chain = _moves(tape, value)
    sizes = [size_of(x.aval) for x in chain]
    return chain[: sizes.index(sizes[-1])]


def _is_light(tape: Tape, step: Step, scores: int) -> bool:
    """Returns whether a step of a mask or a bias is better done a block at a time."""
    if not step.is_cheap or not tape.fused.isdisjoint(step.results):
        return False
    return step.names <= _MOVES or not any(
        value.dtype in CASTABLE
        and (value.past.activation or (not tape.maker(value) and size_of(value.aval) >= scores))
        for value in step.operands
    )
