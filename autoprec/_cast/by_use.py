"""Finds the rules by use that rest on a matmul and its operands alone."""

import math
from collections.abc import Iterator
from typing import Any

from autoprec import _jax
from autoprec._cast.op import Op
from autoprec._facts.roundings import FEW_CHOICES, THIN, is_toy, sorted_axis
from autoprec._formats.matmul import Matmul
from autoprec._jax import Eqn, Params, size_of
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import NARROW

_FAR = 16  # How many times smaller a condensing matmul's result is than its larger operand.
_TOY_ROWS = 8  # People try autocast on thin products of no more rows than this first.


def found(op: Op, matmul: Matmul) -> Iterator[uses.Use]:
    """Yields the rules that take a matmul."""
    lhs, rhs = operands = op.operands[:2]
    if op.site.policy.compute == "fp16" and any(x.past.spectrum or x.past.grown for x in operands):
        yield uses.SPECTRUM
    # A promoted weight does not count. It is on the right, or it meets an activation.
    if (lhs.past.exact and (lhs.past.activation or not rhs.past.activation)) or (
        rhs.past.exact and (rhs.past.activation or lhs.dtype in NARROW)
    ):
        yield uses.SHARP
    if matmul.is_convolution:
        outputs, inputs, *window = (
            rhs.aval.shape[axis] for axis in matmul.params["dimension_numbers"].rhs_spec
        )
        if inputs == 1 and isinstance(outputs, int) and outputs <= THIN and window:
            yield uses.THIN
    elif matmul.is_dot and all(isinstance(size, int) for size in matmul.dot_sizes()):
        m, k, n = matmul.dot_sizes()
        # Under `vmap`, a product that looks like one row's has many.
        left, right = (max(x.past.mapped, _jax.mapped_size(x.data)) for x in operands)
        batch = size_of(lhs.aval) // max(m * k, 1)
        if (lhs.past.solved or rhs.past.solved) and batch * m * k * n <= uses.LARGE:
            yield uses.LINEAR_ALGEBRA
        # A weight's gradient contracts the batch, which is thin in a trial.
        toy = _TOY_ROWS**2 if op.site.differentiated else _TOY_ROWS
        if k <= THIN and max(m * left, n * right) * batch > toy:
            yield uses.THIN
        elif matmul.is_batched and all(matmul.activations) and k < min(m, n):
            yield uses.SHARP  # Attention's scores.
        elif max(m * left, n * right) * k >= _FAR * m * n * max(left, right):
            yield uses.SHARP  # Its result is far smaller than its operands.


def is_trial(matmul: Matmul, mapped: int, *, alone: bool) -> bool:
    """Returns whether a matmul is one that people try autocast on, and expect to see rounded."""
    if not matmul.is_dot:
        return alone
    m, k, n = map(size_of, matmul.dot_sizes())
    lhs, rhs = (math.prod(map(size_of, shape)) for shape in matmul.shapes)
    toy = 1 < n <= 64 // max(k, 1) or is_toy([lhs, rhs, lhs * n // max(k, 1)], mapped)
    return toy or (alone and k == (n if n > 1 else m))


def holds_tolerance_loop(op: Op) -> bool:
    """Returns whether a call is such a loop, or is a custom derivative of one."""
    if op.primitive.name == "while":
        return _stops_on_tolerance(op.params)
    if op.eqn is None or op.primitive.name not in _jax.CUSTOM_RULES:
        return False
    # Its backward rule repeats the steps in a loop that only counts.
    loops = [eqn for eqn in _jax.walk(op.eqn.params["call_jaxpr"]) if eqn.primitive.name == "while"]
    return any(_stops_on_tolerance(eqn.params) for eqn in loops)


def _stops_on_tolerance(params: Params) -> bool:
    """Whether the loop's test compares an error of its matmuls, and picks from no vocabulary."""
    eqns = [eqn for jaxpr in _jax.behind_loop_test(params) for eqn in _jax.walk(jaxpr)]

    def reads_floats(eqn: Eqn) -> bool:
        return any(_jax.is_inexact(x.aval) for x in eqn.invars)

    def decodes(eqn: Eqn) -> bool:
        axes = eqn.params.get("axes") or [sorted_axis(eqn.params)]
        shape = eqn.invars[0].aval.shape
        return math.prod(size_of(shape[axis]) for axis in axes) > FEW_CHOICES

    def having(traits: int, *names: str) -> list[Any]:
        found = (eqn for eqn in eqns if safety.has(eqn, traits) or eqn.primitive.name in names)
        return list(filter(reads_floats, found))

    picks = having(safety.RANKS | safety.ARGMAX)
    measures = having(0, "lt", "le", "gt", "ge") and having(safety.POWER, "sub", "abs", "sqrt")
    return bool(measures and having(safety.MULTIPLIES | safety.FACTORISES)) and not any(
        map(decodes, picks)
    )
