"""The blockwise version of the commonest attention: full, causal or windowed, and nothing else.

Knowing the whole formula, it saves each row's log-sum-exp and transposes nothing as large as the
scores. On a CPU that is faster than running the program's own ops.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._passes.attention import blockwise
from autoprec._passes.attention.kernel import padded

_dot = functools.partial(jnp.matmul, preferred_element_type=jnp.float32, precision="default")


class _Tiles(NamedTuple):
    """Blocks of `rows` queries for `heads` heads of the keys, in a window `left` and `right`."""

    queries: int
    keys: int
    rows: int
    heads: int
    loops: int
    left: int
    right: int
    scale: float

    def split(self, x: jax.Array, shared: int) -> jax.Array:
        """Takes an array by batch, query and head to one by heads, block, head and row."""
        batch, _, heads, width = x.shape
        x = padded(x, {-3: self.queries + -self.queries % self.rows})
        x = x.reshape(batch, -1, self.rows, shared, heads // shared, width)
        x = x.transpose(0, 3, 1, 4, 2, 5)
        return x.reshape(-1, self.heads, x.shape[2], heads // shared * self.rows, width).swapaxes(
            1, 2
        )

    def join(self, x: jax.Array, batch: int) -> jax.Array:
        """Undoes `split`."""
        _, blocks, _, rows, width = x.shape
        x = x.swapaxes(1, 2).reshape(batch, -1, blocks, rows // self.rows, self.rows, width)
        x = x.transpose(0, 2, 4, 1, 3, 5).reshape(batch, blocks * self.rows, -1, width)
        return x[:, : self.queries]

    def split_keys(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(-1, self.heads, self.keys, x.shape[-1])

    def scan(self, body: Any, carry: Any, blocks: Any) -> tuple[Any, Any]:
        """Scans `body(carry, block, first query, first key, width)`, one loop for each width."""
        count = len(blocks[0])
        step = -(-count // self.loops)

        def width(i: int) -> int:
            end = (i // step + 1) * step * self.rows
            return min(self.keys, end + self.right, self.left + self.rows + self.right)

        def run(width: int, carry: Any, x: Any) -> Any:
            start = x[0] * self.rows
            first = (
                jnp.clip(start - self.left, 0, self.keys - width) if self.left < self.queries else 0
            )
            return body(carry, x[1], start, first, width)

        outs = []
        for size, group in itertools.groupby(range(count), width):
            low, *rest = group
            high = low + 1 + len(rest)
            xs = jnp.arange(low, high, dtype=jnp.int32), [x[low:high] for x in blocks]
            carry, out = lax.scan(functools.partial(run, size), carry, xs)
            outs.append(out)
        return carry, jax.tree.map(lambda *xs: jnp.concatenate(xs), *outs)

    def scores(self, q: jax.Array, keys: jax.Array, start: Any, first: Any) -> jax.Array:
        scores = _dot(q, keys) * self.scale
        if self.left >= self.queries and self.right >= self.keys:
            return scores
        row, key = (lax.broadcasted_iota(jnp.int32, scores.shape, i) for i in (1, 2))
        row = lax.rem(row, jnp.int32(self.rows)) if q.shape[1] > self.rows else row
        ahead = first + key - jnp.minimum(start + row, self.queries - 1)  # Padding sees keys too.
        seen = ahead <= self.right
        return jnp.where(
            seen & (ahead >= -self.left) if self.left < self.queries else seen, scores, -jnp.inf
        )


def _tiles(
    platform: str,
    q: Any,
    k: Any,
    *,
    scale: float,
    is_causal: bool = False,
    local_window_size: Any = None,
) -> _Tiles:
    (batch, queries, heads, _), (_, keys, shared, _) = q.shape, k.shape
    left, right = local_window_size or (queries, 0 if is_causal else keys)
    rows = blockwise.rows_for(platform, queries, skips=is_causal or local_window_size is not None)
    scores = heads // shared * rows * min(keys, left + rows + right)
    together = blockwise.divisor(batch * shared, blockwise.budget(platform) // scores)
    return _Tiles(queries, keys, rows, together, blockwise.most_loops(platform), left, right, scale)


def forward(platform: str, q: Any, k: Any, v: Any, *, training: bool, **options: Any) -> list[Any]:
    """Returns the result, and in training the float32 log-sum-exp of each row."""
    tiles, cut = _tiles(platform, q, k, **options), lax.dynamic_slice_in_dim

    def heads(arrays: Any) -> Any:
        blocks, keys, values = arrays

        def block(_: Any, xs: Any, start: Any, first: Any, width: int) -> Any:
            scores = tiles.scores(xs[0], cut(keys, first, width, 2), start, first)
            top = scores.max(-1, keepdims=True)
            weights = jnp.exp(scores - top)
            total = weights.sum(-1, keepdims=True)
            out = _dot(weights.astype(q.dtype), cut(values, first, width, 1)) / total
            return None, (out.astype(q.dtype), top + jnp.log(total))

        return tiles.scan(block, None, [blocks])[1]

    arrays = tiles.split(q, k.shape[2]), tiles.split_keys(k).mT, tiles.split_keys(v)
    out, lse = (tiles.join(x, len(q)) for x in lax.map(heads, arrays))
    return [out, lse[..., 0].mT] if training else [out]


def backward(
    platform: str,
    q: Any,
    k: Any,
    v: Any,
    *,
    out: Any,
    lse: Any,
    cotangent: Any,
    bias_gradient: bool,
    **options: Any,
) -> list[Any]:
    """Returns the gradients of `q`, `k` and `v`, given the forward results."""
    tiles, cut = _tiles(platform, q, k, **options), lax.dynamic_slice_in_dim
    # Without the barrier, XLA would keep the forward pass's scores rather than recompute them.
    q, k, v, cotangent = lax.optimization_barrier((q, k, v, cotangent))
    mean = (out.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(-1, keepdims=True)

    def heads(arrays: Any) -> Any:
        blocks, keys, values = arrays
        keys_t, values_t = keys.mT, values.mT

        def block(totals: Any, xs: Any, start: Any, first: Any, width: int) -> Any:
            queries, cotangent, lse, mean = xs
            scores = tiles.scores(queries, cut(keys_t, first, width, 2), start, first)
            weights = jnp.exp(jnp.minimum(scores - lse, 0))  # The two passes may round apart.
            slope = _dot(cotangent, cut(values_t, first, width, 2)) - mean
            grad = (weights * slope * tiles.scale).astype(q.dtype)
            parts = _dot(queries.mT, grad), _dot(cotangent.mT, weights.astype(q.dtype))
            totals = [
                lax.dynamic_update_slice_in_dim(total, cut(total, first, width, 2) + x, first, 2)
                for total, x in zip(totals, parts, strict=True)
            ]
            return totals, _dot(grad, cut(keys, first, width, 1)).astype(q.dtype)

        totals, grad = tiles.scan(block, [jnp.zeros_like(keys_t, jnp.float32)] * 2, blocks)
        return grad, [x.mT.astype(q.dtype) for x in totals]

    blocks = [tiles.split(x, k.shape[2]) for x in (q, cotangent, lse.mT[..., None], mean)]
    grad, others = lax.map(heads, (blocks, tiles.split_keys(k), tiles.split_keys(v)))
    by_head = (len(k), k.shape[2], tiles.keys, -1)
    return [tiles.join(grad, len(q)), *(x.reshape(by_head).swapaxes(1, 2) for x in others)]
