"""Where each value comes from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import Atom, Aval, Eqn, dtype_of, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32, NARROW


class Past(NamedTuple):
    """Where a value comes from.

    Attributes:
        activation: Whether it derives from a matmul's result.
        widened_from: The 16-bit dtype that the program widened it, or an ancestor, from.
        reduced: Whether it is a reduction of such a widened value.
        exact: Whether it is such a widened value itself, at most moved since.
        spectrum: Whether it derives from a Fourier transform, with no logarithm or matmul since.
        grown: Whether it is an exponential that nothing has shifted or normalised.
        tamed: Whether it holds a maximum, or a sum of exponentials, which would do that.
        solved: Whether it derives from a factorisation or a solve, with no matmul since.
        mapped: How many arrays it stands for, under the `vmap`s around the block.
    """

    activation: bool = False
    widened_from: np.dtype | None = None
    reduced: bool = False
    exact: bool = False
    spectrum: bool = False
    grown: bool = False
    tamed: bool = False
    solved: bool = False
    mapped: int = 1

    @property
    def is_telling(self) -> bool:
        """Whether a rule by use reads it in eager code too."""
        return self.exact or self.spectrum or self.grown or self.tamed or self.solved


UNKNOWN, ACTIVATION = Past(), Past(activation=True)
_SOURCES = safety.FOURIER | safety.FACTORISES | safety.EXP | safety.EXTREME
_BOUNDS = safety.LOG | safety.TAME | safety.PERIODIC | safety.COMPARES | safety.MULTIPLIES


def after(op: Any, avals: Sequence[Aval], pasts: Sequence[Past], result: Aval) -> Past:
    """Returns the past of a result of an op other than a product, given its operands'."""
    kind, traits = safety.kind_of(op), summaries.traits_of(op)
    widens = kind == safety.CAST and avals[0].dtype in NARROW
    name = _jax.name_of(op.primitive, op.params)
    grows = name == "cumprod" or (name == "pow" and size_of(avals[-1]) > 1)
    if not (widens or grows or traits & _SOURCES) and {*pasts} <= {UNKNOWN, ACTIVATION}:
        return ACTIVATION if ACTIVATION in pasts else UNKNOWN
    spectrum = traits & safety.FOURIER or (
        any(x.spectrum for x in pasts) and not traits & safety.LOG
    )
    grown, tamed = _growth(kind, traits | safety.EXP * grows, pasts)
    past = Past(
        grown=grown,
        tamed=tamed,
        activation=any(x.activation for x in pasts),
        spectrum=bool(spectrum) and not traits & safety.MULTIPLIES,
        solved=bool(traits & safety.FACTORISES) or any(x.solved for x in pasts),
        mapped=max((x.mapped for x in pasts), default=1),
    )
    if dtype_of(result) != F32:
        return past
    if widens:
        return past._replace(widened_from=avals[0].dtype, exact=True)
    pairs = list(zip(avals, pasts, strict=True))
    widened = [(aval, x) for aval, x in pairs if x.widened_from is not None]
    if not widened:
        return past
    reduced = kind == safety.REDUCTION or all(
        x.reduced and size_of(aval) >= size_of(result) for aval, x in widened
    )
    moves = kind == safety.MOVE or (kind != safety.CALL and bool(traits & safety.LABEL))
    exact = moves and all(x.exact for aval, x in pairs if dtype_of(aval) in CASTABLE)
    return past._replace(widened_from=widened[0][1].widened_from, reduced=reduced, exact=exact)


def _growth(kind: str, traits: int, pasts: Sequence[Past]) -> tuple[bool, bool]:
    """Returns a result's `grown` and `tamed`. A small call counts as all its ops at once."""
    grown, tamed = any(x.grown for x in pasts), any(x.tamed for x in pasts)
    if traits & _BOUNDS and kind != safety.LINEAR and not traits & (safety.EXTREME | safety.PICKS):
        return False, False
    if traits & safety.EXP:
        return not tamed and not traits & (safety.EXTREME | safety.SUMS | safety.LOG), False
    sums = kind == safety.SUM or traits & safety.SUMS
    tamed = bool(tamed or traits & safety.EXTREME or (grown and sums))
    return grown and not tamed, tamed


def of_array(array: _jax.Array) -> Past:
    """Returns the past of an array from outside the block."""
    return Past(mapped=_jax.mapped_size(array))


def of_product(pasts: Sequence[Past], *, activation: bool = True) -> Past:
    """Returns the past of a matmul's result."""
    return Past(activation, mapped=max(x.mapped for x in pasts))


class Pasts(_jax.Walker[Past]):
    """Finds the past of every value of a jaxpr."""

    def constant(self, atom: Atom, path: _jax.Path) -> Past:
        return UNKNOWN

    def apply(self, eqn: Eqn, operands: list[Past], path: _jax.Path) -> Sequence[Past]:
        if summaries.is_product(eqn):
            return [of_product(operands)]
        if eqn.primitive.name == _jax.REPLACEMENT:  # In a checkpoint that was opened and closed.
            return [ACTIVATION] * len(eqn.outvars)
        if through := self.through(eqn, operands):
            return through[0]
        avals = [x.aval for x in eqn.invars]
        return [after(eqn, avals, operands, var.aval) for var in eqn.outvars]

    def through(self, eqn: Eqn, operands: Sequence[Past]) -> Any:
        """Returns what `call` does, or None if this is no call. Equal layers are walked once."""
        if safety.kind_of(eqn) != safety.CALL or not (bodies := _jax.bodies(eqn)):
            return None
        key = eqn.primitive, *bodies[1:], *operands
        return _jax.cached_on(bodies[0], key, lambda _: self.call(eqn, operands, ()))

    def join(self, one: Past, other: Past) -> Past:
        same = one.widened_from is not None and one[1:4] == other[1:4]
        return Past(
            one.activation or other.activation,
            *(one if same else UNKNOWN)[1:4],  # type: ignore[arg-type]
            spectrum=one.spectrum or other.spectrum,  # type: ignore[misc]
            grown=one.grown or other.grown,
            tamed=one.tamed or other.tamed,
            solved=one.solved or other.solved,
            mapped=max(one.mapped, other.mapped),
        )
