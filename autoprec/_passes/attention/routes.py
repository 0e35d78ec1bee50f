"""The ways to run one attention: cuDNN where it can be had, blockwise, or the user's kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import Array, Deferred, Hardware, Some, choose
from autoprec._passes.attention import cudnn
from autoprec._passes.attention.blockwise import Blockwise
from autoprec._passes.attention.kernel import Kernel, call_own
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax

Moving = tuple[int, ...]  # The positions of the inputs that are being differentiated.


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """Three forms of one function of some arrays `xs`.

    Attributes:
        plain: `plain(*xs)` is the result, in ops that any transformation can go through.
        forward: `forward(moving, target, *xs)` is the result, then what `backward` needs. A target
            of None asks for the form that suits any hardware.
        backward: `backward(moving, target, xs, results, cotangent)` is `Some` gradients.
    """

    plain: Callable[..., jax.Array]
    forward: Callable[..., list[Array]]
    backward: Callable[..., Some]


def attend(route: Route, xs: Sequence[Array], moving: Moving = ()) -> list[Array]:
    """Returns the result, and then what a gradient for the `moving` inputs needs.

    Those take the route. Every other derivative is that of the plain form.
    """

    def jvp(xs: list[Array], dots: Some) -> tuple[list[Array], Some]:
        results = attend(route, xs, now := tuple(dots))
        tangent = _tangent(route, now, len(xs), [*xs, *results], dots)
        if moving != now:
            results = attend(route, xs, moving) if moving else results[:1]
        return results, {0: tangent}  # No derivative reads the saved values.

    plain = functools.partial(_anywhere, route, moving)
    lowered = functools.partial(route.forward, moving)
    traced = _anywhere.trace(route, moving, *xs).jaxpr
    return Deferred("attention", plain, traced.out_avals, lowered, jvp, effects=traced.effects)(*xs)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _anywhere(route: Route, moving: Moving, *xs: Array) -> list[Array]:
    return route.forward(moving, None, *xs)


def _tangent(route: Route, moving: Moving, count: int, saved: list[Array], dots: Some) -> Array:
    """Returns the result's tangent, given the `count` inputs and then the forward results."""
    start, types = len(saved), [jax.typeof(x).to_tangent_aval() for x in saved]

    def pushed(*args: Array) -> list[Array]:
        moved = dict(zip(moving, args[start:], strict=True))
        return _jax.pushed(lambda *xs: [route.plain(*xs)], args[:count], moved)[1]

    def pulled(*args: Array) -> list[Array]:
        return list(_jax.pulled(route.plain, args[:count], moving)[1](args[-1])[0].values())

    def backward(target: Hardware, *args: Array) -> list[Array]:
        return list(route.backward(moving, target, args[:count], args[count:-1], args[-1]).values())

    def transposed(args: list[Array], cotangents: list[Array]) -> Some:
        call = Deferred("attention_gradient", pulled, [types[i] for i in moving], backward)
        return dict(enumerate(call(*args[:start], *cotangents), start))

    call = Deferred("attention_tangent", pushed, [types[count]], transposed=transposed)
    return call(*saved, *dots.values())[0]


def blockwise(roles: Roles, softmax: Softmax, dtype: np.dtype) -> Route:
    """Returns the route that runs the program's own ops. Its result has `dtype`."""
    masks = Masks(roles, softmax, [*roles.others, roles.queries, *roles.keys])
    blocks = functools.partial(Blockwise, roles, softmax, dtype)
    plain = jax.jit(blocks().forward, inline=True)

    def run(target: Hardware, xs: Sequence[Array], fn: Callable[[Blockwise], Any]) -> Any:
        seen = masks.band.end - masks.band.first if softmax.skips else np.zeros(1)
        gains = seen.min() > 0 and seen.mean() <= 0.8 * roles.keys[0].size
        return choose(
            masks.ordinary(xs) if gains else False,
            lambda: fn(blocks(target, masks.band)),
            lambda: fn(blocks(target)),
        )

    def forward(moving: Moving, target: Hardware | None, *xs: Array) -> list[Array]:
        return [run(target, xs, lambda way: way.forward(*xs)) if target else plain(*xs)]

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        return run(target, xs, lambda way: way.backward(moving, xs, cotangent))

    return Route(plain, forward, backward)


def with_cudnn(kernel: Kernel, other: Route, whole: Route, *, insist: bool) -> Route:
    """Returns the route that takes cuDNN where it can, and else `other`.

    Arrays that cuDNN would get wrong take `whole`, which is `other` with every key.
    """

    def has_cudnn(target: Hardware) -> bool:
        if (reason := cudnn.obstacle(target, kernel.width)) and insist:
            raise refusal(reason)
        return not reason

    def forward(moving: Moving, target: Hardware | None, *xs: Array) -> list[Array]:
        def exact(route: Route = whole) -> list[Array]:
            [out] = route.forward(moving, target, *xs)
            if not moving:
                return [out]
            return [out, jnp.zeros_like(kernel.unarrange(out)[..., 0].mT, jnp.float32)]

        def fast() -> list[Array]:
            out, *lse = cudnn.forward(devices, call, training=bool(moving))
            return [kernel.finish(call, out), *lse]

        if not target or not has_cudnn(target):
            return exact(other)
        call, devices = kernel.call(xs, two_sided=False), target.unsharded
        return choose(call.safe, fast, exact)

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        def exact(route: Route = whole) -> Some:
            return route.backward(moving, target, xs, results, cotangent)

        def resumed(*xs: Array) -> jax.Array:
            call = kernel.call(xs, two_sided=False)
            out = kernel.unarrange(results[0]).astype(call.arrays[0].dtype)
            return kernel.finish(call, cudnn.with_result(target.unsharded, call, out, results[1]))

        if not has_cudnn(target):
            return exact(other)
        # Asked again, a rounding could change the answer. The other way leaves a log-sum-exp of 0.
        took_it = kernel.needs_no_mask(two_sided=False) or results[1].any()
        return choose(took_it, lambda: _jax.pulled(resumed, xs, moving)[1](cotangent)[0], exact)

    return Route(other.plain, forward, backward)


def with_own(kernel: Kernel, other: Route, own: Callable[..., Any]) -> Route:
    """Returns the route through the user's kernel, and its own gradient."""
    trees: dict[Moving, Any] = {}

    def run(*xs: Array) -> jax.Array:
        call = kernel.call(xs, two_sided=True)
        return choose(
            call.safe, lambda: kernel.finish(call, call_own(own, call)), lambda: other.plain(*xs)
        )

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def traced_once(moving: Moving, *xs: Array) -> list[Array]:
        if not moving:
            return [run(*xs)]
        out, pull = _jax.pulled(run, xs, moving)
        saved, tree = jax.tree.flatten(pull)
        inputs = {i: j for i, leaf in enumerate(saved) for j, x in enumerate(xs) if leaf is x}
        trees[moving] = tree, inputs
        return [out, *(leaf for i, leaf in enumerate(saved) if i not in inputs)]

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        (tree, inputs), rest = trees[moving], iter(results[1:])
        saved = [xs[inputs[i]] if i in inputs else next(rest) for i in range(tree.num_leaves)]
        return tree.unflatten(saved)(cotangent)[0]

    return Route(other.plain, lambda moving, _, *xs: traced_once(moving, *xs), backward)


def refusal(reason: str) -> ValueError:
    """Returns the error for `attention="cudnn"`."""
    return ValueError(
        f'attention="cudnn" cannot be had, because {reason}. Use attention="auto", which takes '
        "cuDNN where it can, or give this module its own policy."
    )
