"""Follows each parameter through a traced program, to the ops that read it."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from autoprec import _jax
from autoprec._blocks.context import autocast
from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Matmul
from autoprec._formats.primitive import matmul_p
from autoprec._policy import safety
from autoprec._policy.dtypes import BF16, F32, FP16
from autoprec._policy.policy import Policy
from autoprec._serving.moves import JOINS, MOVES, sources

_CALLS = (_jax.JIT, _jax.CHECKPOINT, *_jax.CUSTOM_RULES, "closed_call", "shard_map")
_NARROW = (BF16, FP16)
_NO_AXES: frozenset[int] = frozenset()


class Form(NamedTuple):
    """How matmuls read a parameter.

    Attributes:
        dtype: The 16-bit dtype that it is rounded to.
        summed: Its axes along which all elements belong to one output channel.
        sizes: For each dot that reads it, how many terms that sums, and for how many channels.
    """

    dtype: np.dtype
    summed: tuple[int, ...]
    sizes: frozenset[tuple[int, int]]


class _View(NamedTuple):
    """A parameter, or part of one, on its way to an op.

    Attributes:
        parameter: Its position.
        axes: For each axis here, the parameter's axes that it runs along.
        rounded: The first other 16-bit dtype that it was cast to, if any.
        looked_up: Whether these are rows that the data chose from a matrix, as from an embedding.
    """

    parameter: int
    axes: tuple[frozenset[int], ...]
    rounded: np.dtype | None = None
    looked_up: bool = False

    def moved(self, groups: Sequence[Iterable[int]]) -> "_View":
        """Returns the view whose axes each run along these of the present ones."""
        axes = (_NO_AXES.union(*(self.axes[axis] for axis in group)) for group in groups)
        return self._replace(axes=tuple(axes))


_Views = tuple[_View, ...]  # A concatenation holds several, and most values none.
_Read = tuple[_View, Form | None]  # There is a form if the reader is a matmul.


def forms(program: Any, count: int) -> list[Form | None]:
    """Returns the form of each of a program's first inputs, or None if it must stay as it is."""
    return list(map(_form, _reads(program, count)))


def read_wider(program: Any, stored: Sequence[Form | None]) -> list[int]:
    """Returns which inputs a program reads in more than their `stored` form, lookups aside."""
    pairs = enumerate(zip(stored, _reads(program, len(stored)), strict=True))
    return [i for i, (form, reads) in pairs if form and not _suffices(form.dtype, reads, True)]


def holds_at_any_batch_size(form: Form, policy: Policy) -> bool:
    """Returns whether the safety list keeps a parameter's dots narrow, for one row or for many."""
    plain = Policy(form.dtype, by_use=policy.by_use)
    return all(_is_narrow(plain, m, k, n) for k, n in form.sizes for m in (1, 2**20))


@functools.lru_cache(maxsize=1024)
def _is_narrow(policy: Policy, m: int, k: int, n: int) -> bool:
    operands = (jax.ShapeDtypeStruct(shape, F32) for shape in ((k, n), (m, k)))
    with jax.default_matmul_precision(None):
        program = jax.make_jaxpr(autocast(policy)(lambda w, x: jnp.matmul(x, w)))(*operands)
    return forms(program, 1) != [None]


def _reads(program: Any, count: int) -> list[list[_Read]]:
    reader = _Reader()
    views = [
        (_View(index, tuple(frozenset([axis]) for axis in range(aval.ndim))),)
        if index < count and aval.dtype in (F32, *_NARROW)
        else ()
        for index, aval in enumerate(program.in_avals)
    ]
    reader.run(_jax.without_dead_code(program), views)
    return [reader.reads[index] for index in range(count)]


def _form(reads: Sequence[_Read]) -> Form | None:
    matmuls = [form for _, form in reads if form]
    is_tied = any(form and not view.looked_up for view, form in reads)
    if not matmuls or matmuls[0].dtype == F32 or not _suffices(matmuls[0].dtype, reads, is_tied):
        return None
    # With a tied embedding, the last is the head.
    return matmuls[-1]._replace(sizes=frozenset().union(*(form.sizes for form in matmuls)))


def _suffices(dtype: np.dtype, reads: Sequence[_Read], is_tied: bool) -> bool:
    return all(
        form.dtype == dtype if form else view.rounded == dtype or (view.looked_up and is_tied)
        for view, form in reads
    )


class _Reader:
    """Evaluates a jaxpr on views, and notes each op that reads one."""

    def __init__(self) -> None:
        self.reads: dict[int, list[_Read]] = collections.defaultdict(list)

    def run(self, jaxpr: Any, operands: Sequence[_Views]) -> None:
        """Notes the reads of a jaxpr whose results are not followed any further."""
        self._note(self._evaluate(jaxpr, operands))

    def _evaluate(self, jaxpr: Any, operands: Sequence[_Views]) -> list[_Views]:
        return _jax.evaluate(jaxpr, operands, self._apply, constant=lambda value, aval: ())

    def _note(self, operands: Sequence[_Views]) -> None:
        for view in itertools.chain(*operands):
            self.reads[view.parameter].append((view, None))

    def _apply(self, eqn: Any, operands: list[_Views]) -> Sequence[_Views]:
        name, params = eqn.primitive.name, eqn.params
        if not any(operands):
            pass
        elif name in MOVES or name in JOINS:
            indices = eqn.invars[1:] if name in MOVES and eqn.invars[0].aval.ndim == 2 else ()
            chosen = not all(isinstance(index, Literal) for index in indices)
            views = (view.moved(sources(eqn)) for view in itertools.chain(*operands))
            views = (view._replace(looked_up=view.looked_up or chosen) for view in views)
            return [tuple(views)] * len(eqn.outvars)
        elif name == "convert_element_type" and params["new_dtype"] in (F32, *_NARROW):
            dtype = params["new_dtype"]
            if dtype in (F32, eqn.invars[0].aval.dtype):
                return operands
            return [tuple(view._replace(rounded=view.rounded or dtype) for view in operands[0])]
        elif eqn.primitive is matmul_p or safety.lookup(name).kind == safety.MATMUL:
            self._matmul(eqn, operands)
        elif name in _CALLS:
            return self._evaluate(_jax.bodies(eqn)[0], operands)
        elif name == "autoprec_deferred":  # A chunked loss head.
            body = _jax.trace(params["fn"], [var.aval for var in eqn.invars])
            return self._evaluate(_jax.without_dead_code(body), operands)
        elif name == "scan":
            consts, carries = _jax.scan_arity(params)
            rows = [tuple(v._replace(axes=v.axes[1:]) for v in views) for views in operands]
            self._note(operands[consts : consts + carries])
            self.run(
                params["jaxpr"], [*operands[:consts], *[()] * carries, *rows[consts + carries :]]
            )
        elif name == "while":
            first = params["cond_nconsts"]
            last = first + params["body_nconsts"]
            self._note(carry := operands[last:])
            self.run(params["cond_jaxpr"], [*operands[:first], *[()] * len(carry)])
            self.run(params["body_jaxpr"], [*operands[first:last], *[()] * len(carry)])
        elif name == "cond":
            for branch in params["branches"]:
                self.run(branch, operands[1:])
        else:
            self._note(operands)
        return [()] * len(eqn.outvars)

    def _matmul(self, eqn: Any, operands: Sequence[_Views]) -> None:
        lhs, rhs = (var.aval for var in eqn.invars[:2])
        if eqn.primitive is matmul_p:
            op = eqn.params["rule"].op
        else:
            op = Bilinear.of(Matmul(eqn.primitive, eqn.params, (lhs.shape, rhs.shape)))
        for side, aval in enumerate((lhs, rhs)):
            names = op.axes[side]
            summed = [i for i, name in enumerate(names) if name.startswith(("k", "window"))]
            channels = [i for i, name in enumerate(names) if name not in op.axes[1 - side]]
            k, n = (math.prod(aval.shape[i] for i in axes) for axes in (summed, channels))
            sizes = frozenset([(k, n)] if op.is_dot else [])
            for view in operands[side]:
                inner, outer = view.moved([summed, set(range(aval.ndim)) - set(summed)]).axes
                dtype = F32 if aval.dtype == F32 else view.rounded or aval.dtype
                self.reads[view.parameter].append((view, Form(dtype, tuple(inner - outer), sizes)))
