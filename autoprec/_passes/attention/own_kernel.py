"""The route through a user's function with the signature of `jax.nn.dot_product_attention`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._jax import Array, Hardware, Some, choose
from autoprec._passes.attention.batches import Batch, narrowed
from autoprec._passes.attention.kernel import Kernel
from autoprec._passes.attention.routes import Moving, Route


def route(kernel: Kernel, other: Route, own: Callable[..., Any]) -> Route:
    """Returns the route through a kernel and its gradient. What it cannot do takes `other`."""
    trees: dict[Moving, Any] = {}

    def run(moving: Moving, *xs: Array) -> jax.Array:
        batch = Batch(kernel, kernel.masks.given(moving), kernel.reach, xs)
        arrays, safe = _masks(kernel, batch, xs)

        def fast() -> jax.Array:
            out = _call(own, _options(kernel), *kernel.prepared(batch.operands, xs), *arrays)
            if arrays[1] is not None:
                flat = batch.flat.mT[..., None]
                out = jnp.where(flat, kernel.dead_rows(batch.operands[2]), out)
            return kernel.finish(out)

        return choose(safe, fast, lambda: other.plain(*xs))

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def traced_once(moving: Moving, *xs: Array) -> list[Array]:
        if not moving:
            return [run(moving, *xs)]
        out, pull = _jax.pulled(functools.partial(run, moving), xs, moving)
        saved, tree = jax.tree.flatten(pull)
        inputs = {i: j for i, leaf in enumerate(saved) for j, x in enumerate(xs) if leaf is x}
        trees[moving] = tree, inputs
        return [out, *(leaf for i, leaf in enumerate(saved) if i not in inputs)]

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        (tree, inputs), rest = trees[moving], iter(results[1:])
        saved = [xs[inputs[i]] if i in inputs else next(rest) for i in range(tree.num_leaves)]
        batch = Batch(kernel, kernel.masks.given(moving), kernel.reach, xs)
        safe: Array = True
        if batch.masks.may_absorb and not batch.covered:
            safe = ~(batch.absorbed & kernel.unarrange(cotangent).any(-1).mT)
        return choose(
            safe,
            lambda: tree.unflatten(saved)(cotangent)[0],
            lambda: other.backward(moving, target, xs, results[:1], cotangent),
        )

    return Route(other.plain, lambda moving, _, *xs: traced_once(moving, *xs), backward)


def _options(kernel: Kernel) -> dict[str, Any]:
    (left, right), most = kernel.reach, kernel.lengths[1] - 1
    options: dict[str, Any] = {"scale": kernel.softmax.scale}
    if right == 0:
        options["is_causal"] = True
    if left is not None or right:
        options["local_window_size"] = tuple(most if x is None else x for x in (left, right))
    return options


def _masks(kernel: Kernel, batch: Batch, xs: Any) -> tuple[tuple[Any, Any], Any]:
    """Returns a bias and a mask, or None for either, and whether they do what the program does."""
    if batch.bare:
        return (None, None), True
    rows, safe, bias = batch.rows, ~batch.unfit(True), batch.bias(kernel.reach, xs)
    mask = None if batch.covered else batch.mask()
    shift = rows.top
    if bias is not None:
        shift, near = batch.shared_shift(kernel.reach)
        safe &= near
    if mask is not None:
        if mask.dtype != bool and bias is None:
            bias = mask
        elif mask.dtype != bool:  # Beside a bias, it is passed as a mask, so it must be one.
            safe &= ((mask == 0) | (mask == -jnp.inf)).all(-1)
        # A kernel may give NaN for a row without keys.
        mask = (mask if mask.dtype == bool else mask > -jnp.inf) | (rows.first >= rows.end)[
            ..., None
        ]
    if bias is not None:
        shift = lax.stop_gradient(jnp.where(jnp.isfinite(shift), shift, 0))[..., None]
        bias = narrowed(bias - shift, kernel.dtype)
    return (bias, mask), safe


def _call(own: Callable[..., Any], options: dict[str, Any], *arrays: Array) -> jax.Array:
    """Returns the result of the user's kernel, which takes exactly one batch dimension."""
    run = functools.partial(_call, own, options)
    q, k, v, bias, mask = arrays
    if q.ndim == 3:
        return run(*jax.tree.map(lambda x: x[None], arrays))[0]
    if q.ndim > 4:
        dims = [None if x is None or len(x) < len(q) else 0 for x in arrays]
        pairs = zip(arrays, dims, strict=True)
        return jax.vmap(run, dims)(*(x if x is None or dim == 0 else x[0] for x, dim in pairs))
    given = {name: x for name, x in (("bias", bias), ("mask", mask)) if x is not None}
    out = own(q, k, v, **given, **options)
    if getattr(out, "shape", None) != q.shape:
        raise ValueError(
            f"attention={getattr(own, '__name__', own)} returned "
            f"{jax.tree.map(jnp.shape, out)} for queries of shape {q.shape}. It must return "
            "one array of the queries' shape, as jax.nn.dot_product_attention does."
        )
    return out
