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

from autoprec import _jax
from autoprec._blocks.context import autocast
from autoprec._cast import marks
from autoprec._cast.region import CURRENT
from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Matmul
from autoprec._formats.primitive import matmul_p
from autoprec._jax import Atom, Eqn
from autoprec._policy import safety
from autoprec._policy.dtypes import BF16, F32, FP16
from autoprec._policy.policy import Policy
from autoprec._serving import heads
from autoprec._serving.moves import sources

_NARROW = (BF16, FP16)
_NO_AXES: frozenset[int] = frozenset()
_LARGE_TABLE = 2**20  # Elements. A smaller one may hold gains or biases, and would save little.


class Form(NamedTuple):
    """How matmuls read a parameter.

    Attributes:
        dtype: The 16-bit dtype that it is rounded to.
        summed: Its axes along which all elements belong to one output channel.
        sizes: For each dot that reads it, how many terms that sums, and for how many channels.
        kept: Why it must have no fewer than 16 bits, if it must.
        is_table: Whether no matmul reads it after all, and the data only looks its rows up.
    """

    dtype: np.dtype
    summed: tuple[int, ...]
    sizes: frozenset[tuple[int, int]] = frozenset()
    kept: str = ""
    is_table: bool = False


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


class _Held(NamedTuple):
    """What one value is.

    Attributes:
        views: The parameters in it. A concatenation holds several, and most values none.
        varies: Whether it rests on the data, or on a matmul, as the next token does.
        products: The last matmuls of a parameter that it comes from.
    """

    views: tuple[_View, ...] = ()
    varies: bool = False
    products: frozenset[heads.Product] = frozenset()


_Read = tuple[_View, Form | None]  # There is a form if the reader is a matmul.


def forms(program: Any, count: int, tables: np.dtype | None = None) -> list[Form | None]:
    """Returns the form of each of a program's first inputs, or None if it must stay as it is.

    Large embeddings get a form too, if there is a dtype for such `tables`.
    """
    reader = _read(program, count)
    found = [_form(reader.reads[i]) for i in range(count)]
    last = reader.heads.parameters([i for i, form in enumerate(found) if form])
    for i, (form, aval) in enumerate(zip(found, program.in_avals, strict=False)):
        views = [view for view, _ in reader.reads[i]]
        if form and i in last:
            found[i] = form._replace(kept=form.kept or heads.REASON)
        elif not form and tables is not None and aval.size >= _LARGE_TABLE and aval.ndim == 2:
            row = _NO_AXES.union(*(axes for view in views for axes in view.axes))
            only_rows = all(view.looked_up and not form for view, form in reader.reads[i])
            if only_rows and len(row) == 1 and aval.dtype in (F32, tables):
                found[i] = Form(tables, tuple(row), is_table=True)
    return found


def read_wider(program: Any, stored: Sequence[Form | None]) -> list[int]:
    """Returns which inputs a program reads in more than their `stored` form, lookups aside."""
    reads = _read(program, len(stored)).reads
    return [i for i, x in enumerate(stored) if x and not _suffices(x.dtype, reads[i], True)]


def holds_at_any_batch_size(form: Form, policy: Policy) -> bool:
    """Returns whether the safety list keeps a parameter's dots narrow, for one row or for many."""
    plain = Policy(form.dtype, by_use=policy.by_use)
    return all(_is_narrow(plain, m, k, n) for k, n in form.sizes for m in (1, 2**20))


@functools.lru_cache(maxsize=1024)
def _is_narrow(policy: Policy, m: int, k: int, n: int) -> bool:
    operands = (jax.ShapeDtypeStruct(shape, F32) for shape in ((k, n), (m, k)))
    with jax.default_matmul_precision(None), CURRENT(None):
        program = jax.make_jaxpr(autocast(policy)(lambda w, x: jnp.matmul(x, w)))(*operands)
    return forms(program, 1) != [None]


def _read(program: Any, count: int) -> "_Reader":
    reader = _Reader()
    inputs = [
        _Held((_View(index, tuple(frozenset([axis]) for axis in range(aval.ndim))),))
        if index < count and aval.dtype in (F32, *_NARROW)
        else _Held(varies=index >= count)
        for index, aval in enumerate(program.in_avals)
    ]
    reader.note(reader.results(_jax.without_dead_code(program), inputs))
    return reader


def _form(reads: Sequence[_Read]) -> Form | None:
    matmuls = [form for _, form in reads if form]
    is_tied = any(form and not view.looked_up for view, form in reads)
    if not matmuls or matmuls[0].dtype == F32 or not _suffices(matmuls[0].dtype, reads, is_tied):
        return None
    # With a tied embedding, the last is the head.
    sizes = frozenset().union(*(form.sizes for form in matmuls))
    return matmuls[-1]._replace(sizes=sizes, kept=max(form.kept for form in matmuls))


def _suffices(dtype: np.dtype, reads: Sequence[_Read], is_tied: bool) -> bool:
    return all(
        form.dtype == dtype if form else view.rounded == dtype or (view.looked_up and is_tied)
        for view, form in reads
    )


def _takes_rows(eqn: Eqn) -> bool:
    """Returns whether an op takes whole rows or columns of a matrix, at given indices."""
    shape, sizes = eqn.invars[0].aval.shape, eqn.params.get("slice_sizes", ())
    return len(shape) == 2 and any(size == whole for size, whole in zip(sizes, shape, strict=False))


class _Reader(_jax.Walker[_Held]):
    """Notes each op that reads a parameter, which a loop that carries it does too."""

    def __init__(self) -> None:
        self.reads: dict[int, list[_Read]] = collections.defaultdict(list)
        self.heads = heads.Heads()

    def note(self, operands: Sequence[_Held]) -> _Held:
        """Notes reads of these values as they are, and returns what is made of them."""
        for view in itertools.chain(*(x.views for x in operands)):
            self.reads[view.parameter].append((view, None))
        return _made_of(operands)

    def constant(self, atom: Atom, path: _jax.Path) -> _Held:
        return _Held()

    def join(self, one: _Held, other: _Held) -> _Held:
        return self.note([one, other])

    def row(self, stack: _Held) -> _Held:
        return stack._replace(
            views=tuple(view._replace(axes=view.axes[1:]) for view in stack.views)
        )

    def apply(self, eqn: Eqn, operands: list[_Held], path: _jax.Path) -> Sequence[_Held]:
        params, kind = eqn.params, safety.kind_of(eqn)
        views = [view for x in operands for view in x.views]
        made = _made_of(operands)
        if eqn.primitive is matmul_p or kind == safety.MATMUL:
            own = self._matmul(eqn, [x.views for x in operands], path)
            self.heads.products |= own
            self.heads.inner |= made.products if own else set()
            return [_Held(varies=True, products=own or made.products)]
        if safety.has(eqn, safety.EXP | safety.ARGMAX):
            self.heads.scored |= made.products
        if not any(_jax.is_inexact(var.aval) for var in eqn.outvars):
            made = made._replace(products=frozenset())  # A chosen token starts afresh.
        if kind == safety.CALL and eqn.primitive.name != _jax.HIJAX:
            if through := self.call(eqn, operands, path):
                return through[0]
        elif not views:
            return [made] * len(eqn.outvars)
        elif bodies := _jax.shown(eqn):
            return self.results(bodies[0], operands, (*path, eqn))
        elif safety.has(eqn, safety.TAKES | safety.JOINS):
            chosen = _takes_rows(eqn) and any(x.varies for x in operands[1:])
            if chosen:
                shape, sizes = eqn.invars[0].aval.shape, eqn.params["slice_sizes"]
                self.heads.vocabularies |= {
                    n for n, size in zip(shape, sizes, strict=True) if size < n
                }
            moved = (view.moved(sources(eqn)) for view in views)
            views = [view._replace(looked_up=view.looked_up or chosen) for view in moved]
            return [made._replace(views=tuple(views))] * len(eqn.outvars)
        elif kind == safety.CAST and (dtype := params["new_dtype"]) in (F32, *_NARROW):
            if dtype not in (F32, eqn.invars[0].aval.dtype):
                views = [view._replace(rounded=view.rounded or dtype) for view in views]
            return [made._replace(views=tuple(views))]
        return [self.note(operands)] * len(eqn.outvars)

    def _matmul(
        self, eqn: Eqn, operands: Sequence[Sequence[_View]], path: _jax.Path
    ) -> frozenset[heads.Product]:
        """Notes the parameters that a matmul reads, and returns their products."""
        if not any(operands):
            return frozenset()
        products, kept = set(), _ruled(eqn, path)
        op = eqn.params["rule"].op if eqn.primitive is matmul_p else Bilinear.of(Matmul.of(eqn))
        for side, aval in enumerate(var.aval for var in eqn.invars[:2]):
            names = op.axes[side]
            summed = [i for i, name in enumerate(names) if name.startswith(("k", "window"))]
            channels = [i for i, name in enumerate(names) if name not in op.axes[1 - side]]
            k, n = (math.prod(aval.shape[i] for i in axes) for axes in (summed, channels))
            sizes = frozenset([(k, n)] if op.is_dot else [])
            for view in operands[side]:
                inner, outer = view.moved([summed, set(range(aval.ndim)) - set(summed)]).axes
                dtype = F32 if aval.dtype == F32 else view.rounded or aval.dtype
                form = Form(dtype, tuple(inner - outer), sizes, kept)
                self.reads[view.parameter].append((view, form))
                products.add(heads.Product(view.parameter, k, n))
        return frozenset(products)


def _made_of(operands: Sequence[_Held]) -> _Held:
    products = frozenset[heads.Product]().union(*(x.products for x in operands))
    return _Held((), any(x.varies for x in operands), products)


def _ruled(eqn: Eqn, path: _jax.Path) -> str:
    """Returns the reason, if a module rule has put a matmul in 16 bits."""
    for op in (eqn, *reversed(path)):
        for entry in reversed(op.source_info.name_stack.stack):
            if isinstance(mark := entry.name, marks.Mark) and mark.ran_in:
                is_ruled = mark.origin and mark.ran_in in ("bf16", "fp16")
                return f"the rule for {mark.origin} keeps it in 16 bits" if is_ruled else ""
    return ""
