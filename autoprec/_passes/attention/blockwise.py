"""Runs the program's own ops on a block of queries at a time, and again in the backward pass."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._facts import axes
from autoprec._facts.layouts import Axis, Block, Span, axes_of, put, take
from autoprec._jax import Array, DType, Eqn, Some, is_inexact
from autoprec._passes.attention.masks import Band
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax

ROWS = 128  # Fewer queries than this make a matmul slow.
_CPU_SCORES, _SCORES = 2**18, 2**25  # In one block: what fits a core's cache, or fills a GPU.
_CPU_LOOPS, _LOOPS = 8, 4  # Each range of keys is a loop of its own to compile.


class _Loop(NamedTuple):
    """Blocks of one shape: each axis in `steps` goes through `count` spans from its first."""

    steps: dict[Axis, tuple[Span, int]]

    def block(self, index: Any) -> Block:
        block = {}
        for axis, (span, count) in reversed(self.steps.items()):
            block[axis] = span
            if count > 1:
                block[axis] = Span(
                    span.start + lax.rem(index, jnp.int32(count)) * span.size, span.size
                )
                index = lax.div(index, jnp.int32(count))
        return block

    def run(self, body: Callable[[Any, Block], Any], carry: Any) -> Any:
        indices = lax.iota(jnp.int32, math.prod(count for _, count in self.steps.values()))
        return lax.scan(lambda x, i: (body(x, self.block(i)), None), carry, indices)[0]


class Blockwise:
    """One way to cut an attention into blocks.

    Only queries are cut, unless `target` says that no other axis can be sharded. Keys outside
    `band` are left out.
    """

    def __init__(
        self,
        roles: Roles,
        softmax: Softmax,
        dtype: DType,
        target: _jax.Hardware | None = None,
        band: Band | None = None,
    ) -> None:
        self._roles, self._layout = roles, roles.flow.layouts[roles.result]
        self._softmax = softmax
        self._aval = roles.result.aval.update(dtype=dtype, weak_type=False)
        self._loops = _loops(roles, target, band)
        cut = {axis for loop in self._loops for axis in loop.steps}
        self._plan = axes.Plan(roles.jaxpr, [(roles.result, self._layout)], cut, roles.flow.layouts)

    def forward(self, *xs: Array) -> jax.Array:
        """Returns the attention's result. Any transformation can go through this."""
        sources = self._plan.prepare(xs, self._roles.bind)

        def body(out: jax.Array, block: Block) -> jax.Array:
            def piece(*sources: Any) -> jax.Array:
                return self._run(self._plan.take(sources, block), block)

            return put(out, jax.checkpoint(piece, prevent_cse=False)(*sources), self._layout, block)

        out = _jax.zeros(self._aval)
        for loop in self._loops:
            out = loop.run(body, out)
        return out

    def backward(self, moving: Sequence[int], xs: Sequence[Array], cotangent: Array) -> Some:
        """Returns the gradients of the `moving` inputs, summed over the blocks in float32."""
        roles, plan = self._roles, self._plan
        live = {
            i: layout
            for i, (var, layout) in enumerate(plan.sources)
            if is_inexact(var.aval) and roles.inputs_of(var) & set(moving)
        }

        def prepare(moved: Some) -> tuple[Some, list[Array]]:
            sources = plan.prepare(_jax.swapped(xs, moved), roles.bind)
            return widen({i: sources[i] for i in live}), sources

        def body(totals: Some, block: Block) -> Some:
            pieces = plan.take(sources, block)
            pieces = _jax.swapped(pieces, widen({i: pieces[i] for i in live}))
            _, pull = _jax.pulled(lambda *pieces: self._run(pieces, block), pieces, live)
            [grads] = pull(take(cotangent, self._layout, block))
            return {
                i: put(totals[i], take(totals[i], layout, block) + grads[i], layout, block)
                for i, layout in live.items()
            }

        # Without the barrier, XLA would keep the forward pass's scores rather than recompute them.
        xs, cotangent = _jax.after(xs, cotangent)
        wide, unprepare, sources = jax.vjp(prepare, {i: xs[i] for i in moving}, has_aux=True)
        totals = {i: _jax.zeros(jax.typeof(x)) for i, x in wide.items()}
        for loop in self._loops:
            totals = loop.run(body, totals)
        return unprepare(totals)[0]

    def _run(self, pieces: Sequence[Any], block: Block) -> jax.Array:
        def bind(eqn: Eqn, *arrays: Array, **changed: Any) -> Any:
            is_shift = eqn.primitive.name == "reduce_max" and self._roles.derived(eqn.invars[0])
            if is_shift and self._softmax.skips:  # Its gradient is zero, and slow to compute.
                arrays = lax.stop_gradient(arrays)
            return self._roles.bind(eqn, *arrays, **changed)

        return self._plan.run(pieces, block, bind)[0].astype(self._aval.dtype)


def _divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` up to `most`, or 1."""
    return max(n for n in range(1, min(max(most, 1), number) + 1) if number % n == 0)


def _loops(roles: Roles, target: _jax.Hardware | None, band: Band | None) -> list[_Loop]:
    queries = roles.queries
    on_cpu, devices = (target.platform == "cpu", target.unsharded) if target else (False, 0)
    budget, most, rows = (_CPU_SCORES, _CPU_LOOPS, ROWS) if on_cpu else (_SCORES, _LOOPS, 8 * ROWS)
    kept = axes_of(roles.flow.layouts[roles.result])
    others = [a for a in roles.axes if a != queries and a in kept and roles.flow.keeps_apart(a)]
    per_row = math.prod(axis.size for axis in roles.axes if axis != queries)
    # There are at least two blocks, and short ones if they skip keys.
    rows = max(min(rows, queries.size // (most if band else 2)) // ROWS, 1) * ROWS
    rows = min(rows, -(-queries.size // 2))
    if devices != 1:
        rows = min(rows, max(budget * devices // per_row // ROWS, 1) * ROWS)
    length = -(-queries.size // (rows * most)) * rows if band else queries.size
    whole = queries.size - queries.size % rows
    edges = sorted({*range(0, whole, length), whole, queries.size})
    loops = []
    for start, end in itertools.pairwise(edges):
        size = min(rows, end - start)
        steps, scores = {queries: (Span(start, size), (end - start) // size)}, size * per_row
        if band:
            [keys] = roles.keys
            first, last = int(band.first[start:end].min()), int(band.end[start:end].max())
            steps[keys] = Span(first, last - first), 1
            scores = scores // keys.size * (last - first)
        for axis in others if devices == 1 else ():
            size = _divisor(axis.size, budget * axis.size // scores)
            if size < axis.size:
                steps = {axis: (Span(0, size), axis.size // size), **steps}
                scores = scores // axis.size * size
        loops.append(_Loop(steps))
    return loops
