"""Runs the program's own ops on a block of queries at a time, and again in the backward pass."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._cast.values import NARROW
from autoprec._rewrites import axes
from autoprec._rewrites.attention.masks import Band
from autoprec._rewrites.attention.roles import Roles
from autoprec._rewrites.layouts import Axis, Block, Span, axes_of, put, take

ROWS = 128  # Fewer queries than this make a matmul slow.
_CPU_SCORES, _SCORES = 2**18, 2**25  # In one block: what fits a core's cache, or fills a GPU.
_LOOPS = 8  # Each range of keys is a loop of its own to compile.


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
        self, roles: Roles, dtype: Any, target: _jax.Target | None = None, band: Band | None = None
    ) -> None:
        self._roles, self._layout = roles, roles.flow.layouts[roles.result]
        self._aval = roles.result.aval.update(dtype=dtype, weak_type=False)
        self._loops = _loops(roles, target, band)
        cut = {axis for loop in self._loops for axis in loop.steps}
        self._plan = axes.Plan(roles.jaxpr, [(roles.result, self._layout)], cut, roles.flow.layouts)

    def forward(self, xs: Sequence[Any]) -> jax.Array:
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

    def backward(self, moving: Sequence[int], xs: Sequence[Any], cotangent: Any) -> list[Any]:
        """Returns the gradients of the `moving` inputs, summed over the blocks in float32."""
        roles, plan = self._roles, self._plan
        live = [
            i
            for i, (var, _) in enumerate(plan.sources)
            if _is_float(var) and roles.inputs_of(var) & set(moving)
        ]

        def prepare(*moved: Any) -> tuple[list[Any], list[Any]]:
            sources = plan.prepare(replaced(xs, moving, moved), roles.bind)
            return [_wide(sources[i]) for i in live], sources

        def body(totals: list[Any], block: Block) -> list[Any]:
            pieces = plan.take(sources, block)
            _, pull = jax.vjp(
                lambda *moved: self._run(replaced(pieces, live, moved), block),
                *(_wide(pieces[i]) for i in live),
            )
            grads = pull(take(cotangent, self._layout, block))
            return [
                put(total, take(total, layout, block) + grad, layout, block)
                for total, grad, layout in zip(totals, grads, layouts, strict=True)
            ]

        # Without the barrier, XLA would keep the forward pass's scores rather than recompute them.
        xs, cotangent = _jax.after(xs, cotangent)
        wide, unprepare, sources = jax.vjp(prepare, *(xs[i] for i in moving), has_aux=True)
        layouts = [plan.sources[i][1] for i in live]
        totals = [_jax.zeros(jax.typeof(x)) for x in wide]
        for loop in self._loops:
            totals = loop.run(body, totals)
        return list(unprepare(totals))

    def _run(self, pieces: Sequence[Any], block: Block) -> jax.Array:
        return self._plan.run(pieces, block, self._roles.bind)[0].astype(self._aval.dtype)


def replaced(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Returns `items` with `others` at `places`."""
    swapped = dict(zip(places, others, strict=True))
    return [swapped.get(i, item) for i, item in enumerate(items)]


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _wide(x: Any) -> Any:
    return x.astype(jnp.float32) if x.dtype in NARROW else x


def _loops(roles: Roles, target: _jax.Target | None, band: Band | None) -> list[_Loop]:
    queries = roles.queries
    kept = axes_of(roles.flow.layouts[roles.result])
    others = [a for a in roles.axes if a != queries and a in kept and roles.flow.keeps_apart(a)]
    budget = _CPU_SCORES if target and target.platform == "cpu" else _SCORES
    per_row = math.prod(axis.size for axis in roles.axes if axis != queries)
    # At least two blocks, and short ones where they can skip keys.
    most = queries.size // (_LOOPS if band else 2)
    rows = min(max(min(budget // per_row, most) // ROWS, 1) * ROWS, -(-queries.size // 2))
    length = -(-queries.size // (rows * _LOOPS)) * rows if band else queries.size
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
        for axis in others if target and target.devices == 1 else ():
            fits = min(max(budget * axis.size // scores, 1), axis.size)
            size = max(n for n in range(1, fits + 1) if axis.size % n == 0)
            if size < axis.size:
                steps = {axis: (Span(0, size), axis.size // size), **steps}
                scores = scores // axis.size * size
        loops.append(_Loop(steps))
    return loops
