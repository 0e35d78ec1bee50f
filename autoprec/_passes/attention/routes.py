"""The ways to run one attention: cuDNN where it can be had, blockwise, or the user's kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import Array
from autoprec._passes.attention import backends
from autoprec._passes.attention.blockwise import Blockwise, replaced
from autoprec._passes.attention.kernel import Kernel, call_own
from autoprec._passes.attention.masks import Masks, choose
from autoprec._passes.attention.primitive import Moving, Route
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax


def blockwise(roles: Roles, softmax: Softmax, dtype: np.dtype) -> Route:
    """Returns the route that runs the program's own ops. Its result has `dtype`."""
    others = [axis for axis in roles.axes if axis not in (roles.queries, *roles.keys)]
    masks = Masks(roles, softmax, [*others, roles.queries, *roles.keys])
    plain = jax.jit(Blockwise(roles, softmax, dtype).forward, inline=True)

    def run(target: _jax.Hardware, xs: Sequence[Array], fn: Callable[[Blockwise], Any]) -> Any:
        band = masks.band if softmax.skips and target else None
        if band and (
            np.any(band.first >= band.end)
            or np.mean(band.end - band.first) > 0.8 * roles.keys[0].size
        ):
            band = None
        return choose(
            band is not None and masks.ordinary(xs),
            lambda: fn(Blockwise(roles, softmax, dtype, target, band)),
            lambda: fn(Blockwise(roles, softmax, dtype, target)),
        )

    def forward(target: _jax.Hardware | None, moving: Moving, xs: Sequence[Array]) -> list[Any]:
        return [run(target, xs, lambda way: way.forward(xs)) if target else plain(list(xs))]

    def backward(target: Any, moving: Moving, xs: Any, results: Any, cotangent: Array) -> list[Any]:
        return run(target, xs, lambda way: way.backward(moving, xs, cotangent))

    return Route(len(roles.open.invars), lambda xs: plain(list(xs)), forward, backward)


def with_backends(
    kernel: Kernel, other: Route, whole: Route, *, cudnn: bool, insist: bool
) -> Route:
    """Returns the route that takes the fastest backend that it may and can, and else `other`.

    Arrays that the backend would get wrong take `whole`, which is `other` with every key.
    """

    def backend_for(target: _jax.Hardware | None) -> Any:
        if target and cudnn:
            if not (reason := backends.cudnn_obstacle(target, kernel.width)):
                return backends.cudnn(target)
            if insist:
                raise refusal(reason)
        simple = target and target.unsharded == 1 and kernel.needs_no_mask(two_sided=True)
        return target and simple and backends.plain_jax(target)

    def forward(target: Any, moving: Moving, xs: Any) -> list[Any]:
        def exact(route: Route = whole) -> list[Any]:
            [out] = route.forward(target, moving, xs)
            if not moving:
                return [out]
            return [out, jnp.zeros_like(kernel.unarrange(out)[..., 0].mT, jnp.float32)]

        def fast() -> list[Any]:
            out, *lse = backends.forward(backend, call, training=bool(moving))
            return [kernel.finish(call, out), *lse]

        if not (backend := backend_for(target)):
            return exact(other)
        call = kernel.call(xs, two_sided=not backend.is_cudnn)
        return choose(call.safe, fast, exact)

    def backward(target: Any, moving: Moving, xs: Any, results: Any, cotangent: Array) -> list[Any]:
        def exact(route: Route = whole) -> list[Any]:
            return route.backward(target, moving, xs, results, cotangent)

        def attend(*moved: Array) -> jax.Array:
            call = kernel.call(replaced(xs, moving, moved), two_sided=not backend.is_cudnn)
            out = kernel.unarrange(results[0]).astype(call.arrays[0].dtype)
            return kernel.finish(call, backends.with_result(backend, call, out, results[1]))

        def fast() -> list[Any]:
            return list(jax.vjp(attend, *(xs[i] for i in moving))[1](cotangent))

        if not (backend := backend_for(target)):
            return exact(other)
        # Asked again, a rounding could change the answer. The other way leaves a log-sum-exp of 0.
        always = kernel.needs_no_mask(two_sided=not backend.is_cudnn)
        return choose(always or results[1].any(), fast, exact)

    return Route(other.count, other.plain, forward, backward)


def with_own(kernel: Kernel, other: Route, own: Callable[..., Any]) -> Route:
    """Returns the route through the user's kernel, and its own gradient."""
    trees: dict[Moving, Any] = {}

    def attend(xs: Sequence[Array]) -> jax.Array:
        call = kernel.call(xs, two_sided=True)
        return choose(
            call.safe, lambda: kernel.finish(call, call_own(own, call)), lambda: other.plain(xs)
        )

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def traced_once(moving: Moving, xs: Any) -> list[Any]:
        if not moving:
            return [attend(xs)]
        out, pull = jax.vjp(
            lambda *moved: attend(replaced(xs, moving, moved)), *(xs[i] for i in moving)
        )
        saved, tree = jax.tree.flatten(pull)
        inputs = {i: j for i, leaf in enumerate(saved) for j, x in enumerate(xs) if leaf is x}
        trees[moving] = tree, inputs
        return [out, *(leaf for i, leaf in enumerate(saved) if i not in inputs)]

    def backward(target: Any, moving: Moving, xs: Any, results: Any, cotangent: Array) -> list[Any]:
        (tree, inputs), rest = trees[moving], iter(results[1:])
        saved = [xs[inputs[i]] if i in inputs else next(rest) for i in range(tree.num_leaves)]
        return list(tree.unflatten(saved)(cotangent))

    return Route(other.count, other.plain, lambda _, m, xs: traced_once(m, list(xs)), backward)


def refusal(reason: str) -> ValueError:
    """Returns the error for `attention="cudnn"`."""
    return ValueError(
        f'attention="cudnn" cannot be had, because {reason}. Use attention="auto", which takes '
        "cuDNN where it can, or give this module its own policy."
    )
