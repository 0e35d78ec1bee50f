"""The primitives behind a fused attention: its result, its tangent and its gradient.

`jax.custom_vjp` would give up forward mode, and could not choose by platform. Here the result and
the gradient take the fastest route that the platform has. Every other derivative is that of
the plain version.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from autoprec import _jax
from autoprec._jax import AnyJaxpr, Array
from autoprec._passes.attention.blockwise import replaced

Moving = tuple[int, ...]  # The positions of the inputs that are being differentiated.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Route:
    """Three forms of one function of some arrays `xs`.

    Attributes:
        count: The number of those arrays.
        plain: `plain(xs)` is the result, in ops that any transformation can go through.
        forward: `forward(target, moving, xs)` is the result, then what `backward` needs. A target
            of None asks for the form that readers of the jaxpr see.
        backward: `backward(target, moving, xs, results, cotangent)` is the gradients.
    """

    count: int
    plain: Callable[..., jax.Array]
    forward: Callable[..., list[Any]]
    backward: Callable[..., list[Any]]

    def __repr__(self) -> str:
        return "attention"

    def mapped(self, dims: Sequence[int | None]) -> "Route":
        """Returns the route for inputs that `vmap` maps over `dims`, each 0 or None."""
        inputs = list(dims)

        def forward(target: Any, moving: Moving, xs: Any) -> list[Any]:
            return jax.vmap(functools.partial(self.forward, target, moving), [inputs])(list(xs))

        def backward(target: Any, moving: Moving, xs: Any, *rest: Any) -> list[Any]:
            one = functools.partial(self.backward, target, moving)
            grads = jax.vmap(one, (inputs, 0, 0))(list(xs), *rest)
            return [x if dims[i] == 0 else x.sum(0) for i, x in zip(moving, grads, strict=True)]

        return Route(
            self.count, lambda xs: jax.vmap(self.plain, [inputs])(list(xs)), forward, backward
        )


forward_p = Primitive("autoprec_attention")  # xs -> results
tangent_p = Primitive("autoprec_attention_tangent")  # xs, results, tangents -> tangent
backward_p = Primitive("autoprec_attention_backward")  # xs, results, cotangent -> gradients


def attend(route: Route, xs: Sequence[Array], moving: Moving = ()) -> list[Any]:
    """Returns the result, and then what a gradient for the `moving` inputs needs."""
    jaxpr = _shown.trace(route, moving, *xs).jaxpr
    return forward_p.bind(*xs, route=route, moving=moving, jaxpr=jaxpr)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _shown(route: Route, moving: Moving, *xs: Array) -> list[Any]:
    return route.forward(None, moving, xs)


def _parts(primitive: Primitive, args: Sequence[Any], route: Route, moving: Moving) -> Any:
    """Returns the inputs, the forward results, and the operands that the op is linear in."""
    linear = len(moving) if primitive is tangent_p else 1
    return list(args[: route.count]), list(args[route.count : -linear]), list(args[-linear:])


def _plain(primitive: Primitive, *args: Any, route: Route, moving: Moving) -> list[Any]:
    xs, _, linear = _parts(primitive, args, route, moving)
    primals = [xs[i] for i in moving]

    def fn(*moved: Array) -> jax.Array:
        return route.plain(replaced(xs, moving, moved))

    if primitive is tangent_p:
        return [jax.jvp(fn, primals, linear)[1]]
    return list(jax.vjp(fn, *primals)[1](*linear))


def _backward(target: _jax.Hardware, *args: Any, route: Route, moving: Moving) -> list[Any]:
    xs, results, [cotangent] = _parts(backward_p, args, route, moving)
    return route.backward(target, moving, xs, results, cotangent)


def _forward_jvp(xs: Any, tangents: Any, *, route: Route, moving: Moving, jaxpr: AnyJaxpr) -> Any:
    now = tuple(i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    results = attend(route, xs, now)
    tangent = tangent_p.bind(*xs, *results, *(tangents[i] for i in now), route=route, moving=now)
    if moving != now:
        results = attend(route, xs, moving) if moving else results[:1]
    # No derivative reads the saved values, so they need no tangents.
    return results, [*tangent, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _linear_jvp(primitive: Primitive, args: Any, tangents: Any, **params: Any) -> Any:
    dots = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return _jax.pushed(functools.partial(_plain, primitive, **params), args, dots)


def _transpose(primitive: Primitive, cotangents: Any, *args: Any, **params: Any) -> list[Any]:
    xs, results, linear = _parts(primitive, args, **params)
    other = backward_p if primitive is tangent_p else tangent_p
    grads = other.bind(*xs, *results, *map(ad.instantiate_zeros, cotangents), **params)
    pairs = zip(grads, linear, strict=True)
    return [None] * len(xs + results) + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def _batch(
    primitive: Primitive, args: Any, dims: Any, *, route: Route, moving: Moving, **_: Any
) -> Any:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    like = next(
        jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True) if dim is not None
    )
    shared = [
        dim is None and i < route.count and (primitive is forward_p or i not in moving)
        for i, dim in enumerate(dims)
    ]

    def leading(x: Any, dim: int | None, shared: bool) -> Any:
        if dim is not None:
            return jnp.moveaxis(x, dim, 0)
        return x if shared else batching.broadcast(x, size, 0, jax.typeof(like).sharding.spec[0])

    args = list(map(leading, args, dims, shared))
    route = route.mapped([None if x else 0 for x in shared[: route.count]])
    if primitive is forward_p:
        results = attend(route, args, moving)
    else:
        results = primitive.bind(*args, route=route, moving=moving)
    return results, [0] * len(results)


forward_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
tangent_p.def_abstract_eval(lambda *avals, route, moving: [avals[route.count].to_tangent_aval()])
backward_p.def_abstract_eval(
    lambda *avals, route, moving: [avals[i].to_tangent_aval() for i in moving]
)
_jax.lower_by_target(forward_p, lambda at, *xs, route, moving, jaxpr: route.forward(at, moving, xs))
_jax.lower_by_target(tangent_p, lambda _, *args, **params: _plain(tangent_p, *args, **params))
_jax.lower_by_target(backward_p, _backward)
ad.primitive_jvps[forward_p] = _forward_jvp
for _p in (forward_p, tangent_p, backward_p):
    _p.multiple_results = True
    batching.primitive_batchers[_p] = functools.partial(_batch, _p)
for _p in (tangent_p, backward_p):
    ad.primitive_jvps[_p] = functools.partial(_linear_jvp, _p)
    ad.primitive_transposes[_p] = functools.partial(_transpose, _p)
