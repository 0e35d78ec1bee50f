"""Runs a head that has been cut: its values, and with them the gradients of its means."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._cast.values import cast
from autoprec._facts import axes
from autoprec._facts.layouts import Axis, Layout, Span, axes_of, only, shape_of
from autoprec._jax import AnyJaxpr, Array, Aval, Eqn, Literal, Some, Var
from autoprec._passes.loss_head import spellings, statistics
from autoprec._passes.loss_head.cuts import Cut
from autoprec._policy.dtypes import CASTABLE, F32


class _Weight(NamedTuple):
    """A source that only a matmul reads, and the dimensions that the matmul sums over."""

    dtype: np.dtype
    reduce_dtype: np.dtype
    summed: Sequence[int]


class _ChunkPlan(axes.Plan):
    def _step(self, eqn: Eqn, layout: Layout) -> Any:
        """An iota over the rows is a source, since a chunk's rows are not a stretch of them."""
        counts = eqn.primitive.name == "iota" and axes_of([layout[eqn.params["dimension"]]])
        return None if counts else super()._step(eqn, layout)


class Loops:
    """The loops of one head. Floats come out in float32, whatever their declared type.

    Attributes:
        wanted: The results.
        avals: Their types.
        kept_avals: The types of what the chunks keep, once it is joined.
        unchunked: The ops that run once, on whole arrays.
    """

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        cut: Cut,
        wanted: Sequence[Var],
        bind: axes.Bind,
        dots: Mapping[Eqn, tuple[np.dtype, np.dtype]],
    ) -> None:
        """`dots` has each head's operand dtype, and that in which devices sum its gradient."""
        self._jaxpr, self._cut, self.wanted, self._bind = jaxpr, cut, wanted, bind
        kept = [var for var, _ in cut.kept]
        given = [(var, only(cut.layouts[var], {cut.axis})) for var in kept]
        self._plan = _ChunkPlan(jaxpr, given, {cut.axis}, cut.layouts)
        self._block = {cut.axis: Span(0, -(-cut.axis.size // cut.count))}
        self._stacked = [bool(axes_of(layout)) for _, layout in self._plan.sources]
        self._tail = _jax.needed(jaxpr.eqns, wanted, set(kept))
        self.unchunked = self._tail + _jax.needed(jaxpr.eqns, [x for x, _ in self._plan.sources])
        self._operands: dict[int, _Weight] = {}
        readers = _jax.readers(jaxpr)
        for i, (var, _) in enumerate(self._plan.sources):
            if len(readers[var]) == 1 and (dot := readers[var][0]) in dots:
                summed = dot.params["dimension_numbers"][0][dot.invars.index(var)]
                self._operands[i] = _Weight(*dots[dot], summed)

        self._layouts = [
            tuple(() if d in cut.summed(*pair) else dim for d, dim in enumerate(layout))
            for pair, (_, layout) in zip(cut.kept, given, strict=False)
        ]
        pairs = zip(kept, self._layouts, strict=True)
        self.kept_avals = [_stored(axes.block_aval(var.aval, x, {})) for var, x in pairs]
        self.avals = [_stored(var.aval) for var in wanted]

    def values(self, *arrays: Array) -> list[Any]:
        """Returns the results."""
        return self.finish(self.chunks(*arrays), arrays)

    def chunks(self, *arrays: Array) -> list[Any]:
        """Returns what the chunks keep. Its derivative makes each chunk's logits again."""
        sources = self._prepare(*arrays)
        chunk = self._chunk_given(sources)

        def body(_: None, pieces: Some) -> tuple[None, list[Any]]:
            return None, _jax.checkpoint(chunk, *_jax.swapped(sources, pieces))

        return self._join(lax.scan(body, None, self._stacks(sources), self._cut.count)[1])

    def finish(self, kept: Sequence[Any], arrays: Sequence[Array]) -> list[Any]:
        """Returns the results, given what the chunks kept."""
        jaxpr, consts = _jax.split_closed(self._jaxpr)
        given = dict(zip(self._cut.kept, kept, strict=False))
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arrays), strict=True))
        env |= {var: array for (var, total), array in given.items() if total is None}
        for eqn in self._tail:
            operands = (
                x.val if isinstance(x, Literal) else given[x, eqn] if (x, eqn) in given else env[x]
                for x in eqn.invars
            )
            env.update(zip(eqn.outvars, self._bind(eqn, *operands), strict=True))
        return widen([env[var] for var in self.wanted])

    def with_gradients(self, means: Sequence[int], moving: list[int], *arrays: Array) -> list[Any]:
        """Returns the results, what was kept, and the gradient of each result in `means`.

        The gradients are by the inputs in `moving`. A mean is affine in what is kept, so each
        row's cotangent is known before the loop, and one pass gives everything.
        """
        inputs = {i: arrays[i] for i in moving}
        sources, unprepare = _jax.pulled(self._prepare, arrays, moving)
        chunk, smooth = self._chunk_given(sources), self.moved(moving)
        moved = [i for i, (var, _) in enumerate(self._plan.sources) if var in smooth]
        blank = list(map(_jax.zeros, self.kept_avals))

        def mean(rows: Some, inputs: Some, kept: Sequence[Any], index: int) -> Any:
            return self.finish(_jax.swapped(kept, rows), _jax.swapped(arrays, inputs))[index]

        def differentiated(operands: list[Any], seeds: list[Some]) -> tuple[list[Any], list[Some]]:
            given = {i: operands[i] for i in moved}
            kept, push = jax.linearize(_jax.of_some(chunk, operands), given)

            def pull(seed: Some) -> Some:
                def seeded(dots: Some) -> Some:  # A seed of zero would cost a pass, or make a NaN.
                    return {i: x for i, x in enumerate(push(dots)) if i in seed}

                return jax.linear_transpose(seeded, given)(seed)[0]

            return kept, list(map(pull, seeds))

        def body(sums: list[Some], xs: tuple[Some, list[Some]]) -> tuple[list[Some], Any]:
            once = jax.checkpoint(differentiated, prevent_cse=False)  # For second derivatives.
            kept, grads = once(_jax.swapped(sources, xs[0]), xs[1])
            sums = [{i: x + g[i] for i, x in s.items()} for s, g in zip(sums, grads, strict=True)]
            return sums, (kept, [self._stacks(g) for g in grads])

        seeds = [
            {i: self._split(x, self._layouts[i], "constant") for i, x in seed.items()}
            for seed in (jax.grad(mean)(self._terms(i, blank), inputs, blank, i) for i in means)
        ]
        start = {i: self._pin(i, jnp.zeros_like(sources[i])) for i in moved if not self._stacked[i]}
        xs = self._stacks(sources), seeds
        sums, (stacks, parts) = lax.scan(body, [start] * len(means), xs, self._cut.count)
        kept = self._join(stacks)
        results = [*self.finish(kept, arrays), *kept]
        for index, summed, stacked in zip(means, sums, parts, strict=True):
            zeros = [_jax.zeros(jax.typeof(x).to_ct_aval()) for x in sources]
            [through] = unprepare(_jax.swapped(zeros, summed | stacked))
            direct = jax.grad(mean, 1)({}, inputs, kept, index)
            results += [through[i] + direct[i] for i in moving]
        return results

    def _terms(self, index: int, kept: Sequence[Any]) -> Some:
        """Returns those of the kept arrays that a mean reads."""
        eqns = _jax.needed(self._tail, [self.wanted[index]])
        return {
            i: kept[i]
            for i, (var, total) in enumerate(self._cut.kept)
            if (total in eqns if total else any(var in _jax.variables(e.invars) for e in eqns))
        }

    def moved(self, moving: Sequence[int]) -> set[Var]:
        """Returns the values that have a derivative by the inputs in `moving`."""
        found = {self._jaxpr.invars[i] for i in moving}
        smooth = (eqn for eqn in self._jaxpr.eqns if eqn.primitive.name != "stop_gradient")
        return _jax.downstream(smooth, found, _jax.is_inexact)

    def has_moved_rows(self, moved: set[Var]) -> bool:
        """Returns whether any of these values is among those that the chunks keep."""
        return any(var in moved for var, _ in self._cut.kept)

    def _prepare(self, *arrays: Array) -> list[Any]:
        """Returns the sources: stacks of chunks, or in float32, since their gradients are sums."""
        sources = self._plan.prepare(arrays, self._bind)
        for i, (_, layout) in enumerate(self._plan.sources):
            array, operand = sources[i], self._operands.get(i)
            if operand and (self._stacked[i] or operand.reduce_dtype == operand.dtype):
                array = cast(array, operand.dtype)
            if self._stacked[i]:
                sources[i] = self._split(array, layout, "edge")
            else:
                sources[i] = widen(self._pin(i, array))
        return sources

    def _pin(self, index: int, array: Array) -> Any:
        """Keeps the compiler from gathering a weight, or scattering its gradient, in each chunk."""
        mesh = self._cut.mesh
        if index not in self._operands or not mesh.auto_axes or mesh.explicit_axes:
            return array
        summed = self._operands[index].summed
        spec = (None if dim in summed else jax.P.UNCONSTRAINED for dim in range(array.ndim))
        return lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P(*spec)))

    def _stacks(self, sources: Sequence[Any] | Some) -> Some:
        items = sources.items() if isinstance(sources, dict) else enumerate(sources)
        return {i: x for i, x in items if self._stacked[i]}

    def _chunk_given(self, sources: Sequence[Any]) -> Callable[..., list[Any]]:
        """Returns the function from one chunk of each source to what that chunk keeps."""
        cut = self._cut
        weights = {
            i: self._pin(i, cast(sources[i], operand.dtype))
            for i, operand in self._operands.items()
            if not self._stacked[i]
        }

        sums = {self._plan.sources[i][0] for i in weights if self._operands[i].reduce_dtype == F32}

        def summing(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
            sides = [i for i, x in enumerate(eqn.invars) if isinstance(x, Var) and x in sums]
            return self._bind(eqn, *arrays, summed=min(sides, default=None), **changed)

        def chunk(*pieces: Array) -> list[Any]:
            given = {i: _read_as(self._pin(i, pieces[i]), x) for i, x in weights.items()}
            bind = spellings.picking(summing, cut.inside)
            inputs = _jax.swapped(pieces, given)
            out = widen(self._plan.run(inputs, self._block, bind, statistics.in_one_pass))
            return [cut.reduced(x, *pair) for x, pair in zip(out, cut.kept, strict=True)]

        return chunk

    def _split(self, array: Array, layout: Layout, padding: str) -> Any:
        """Returns the stack of an array's chunks."""
        count, size = self._cut.count, self._block[self._cut.axis].size
        major, rows, minor = _spread(layout, self._cut.axis)
        array = jnp.reshape(array, (*major, rows, *minor))
        if extra := count * size - rows:
            widths = [(0, extra * (dim == len(major))) for dim in range(array.ndim)]
            array = jnp.pad(array, widths, padding)
        array = jnp.moveaxis(array.reshape(*major, size, count, *minor), len(major) + 1, 0)
        return array.reshape(count, *shape_of(layout, self._block))

    def _join(self, stacks: Sequence[Any]) -> list[Any]:
        """Undoes `_split` for what the chunks keep."""
        count, size, arrays = self._cut.count, self._block[self._cut.axis].size, []
        for stack, layout in zip(stacks, self._layouts, strict=True):
            major, rows, minor = _spread(layout, self._cut.axis)
            array = jnp.moveaxis(stack.reshape(count, *major, size, *minor), 0, len(major) + 1)
            array = array.reshape(*major, size * count, *minor)
            if size * count > rows:
                array = lax.slice_in_dim(array, 0, rows, axis=len(major))
            arrays.append(array.reshape(shape_of(layout, {})))
        return arrays


@jax.custom_jvp
def _read_as(array: Array, copy: Any) -> Any:
    """Returns `array` by reading a copy of it, which may be narrower. The gradient is `array`'s."""
    return cast(copy, array.dtype)


_read_as.defjvp(lambda xs, dots: (_read_as(*xs), dots[0]))


def _spread(layout: Layout, axis: Axis) -> tuple[list[int], int, list[int]]:
    """Returns the sizes before `axis`, its own and those after it, with a dimension for each."""
    parts = [part for dim in layout for part in dim or (Axis(None, 1),)]
    sizes, at = [part.size for part in parts], parts.index(axis)
    return sizes[:at], sizes[at], sizes[at + 1 :]


def _stored(aval: Aval) -> Any:
    return aval.update(dtype=F32, weak_type=False) if aval.dtype in CASTABLE else aval
