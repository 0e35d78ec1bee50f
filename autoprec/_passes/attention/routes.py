"""What a way to run one attention is, how derivatives take it, and the way that always works."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import Array, Deferred, Hardware, Some
from autoprec._passes.attention.blockwise import ROWS, Blockwise, Extents, statistics
from autoprec._passes.attention.kernel import size
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax
from autoprec._policy.dtypes import F32

Moving = tuple[int, ...]  # The positions of the inputs that are being differentiated.


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The forms of one function of some arrays `xs`.

    Attributes:
        plain: `plain(*xs)` is the result, in ops that any transformation can go through.
        forward: `forward(moving, target, *xs)` is the result, then what `backward` needs. A target
            of None asks for the form that suits any hardware.
        backward: `backward(moving, target, xs, results, cotangent)` is `Some` gradients.
        unsaved: `unsaved(moving)` is zeros in place of what `forward` saves.
    """

    plain: Callable[..., jax.Array]
    forward: Callable[..., list[Array]]
    backward: Callable[..., Some]
    unsaved: Callable[[Moving], list[Array]] = lambda _: []

    def __post_init__(self) -> None:
        for name in ("plain", "forward", "backward"):
            object.__setattr__(self, name, _jax.lenient()(getattr(self, name)))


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
    needs: Any = {"effects": traced.effects, "on_devices": _jax.needs_devices(traced)}
    return Deferred("attention", plain, traced.out_avals, lowered, jvp, **needs)(*xs)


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

    def transposed(args: list[Array], cotangents: Some) -> Some:
        needs = _jax.needs_devices(_anywhere.trace(route, moving, *args[:count]).jaxpr)
        avals = [types[i] for i in moving]
        call = Deferred("attention_gradient", pulled, avals, backward, on_devices=needs)
        return dict(enumerate(call(*args[:start], cotangents[0]), start))

    call = Deferred("attention_tangent", pushed, [types[count]], transposed=transposed)
    return call(*saved, *dots.values())[0]


def blockwise(
    roles: Roles, softmax: Softmax, masks: Masks, dtype: np.dtype, *, pays: bool
) -> Route:
    """Returns the route that runs the program's own ops. Its result has `dtype`.

    Unless that `pays`, it cuts blocks only for a CPU, whose cache they fit.
    """
    blocks = functools.partial(Blockwise, roles, softmax, dtype)
    plain = jax.jit(lambda *xs: blocks().forward(*xs)[0], inline=True)

    def is_whole(target: Hardware) -> bool:
        return not pays and (target.platform != "cpu" or size(roles.rows) < ROWS)

    def way(target: Hardware, xs: Sequence[Array]) -> Blockwise:
        if is_whole(target):
            return blocks(target, whole=True)
        return blocks(target, extents=_extents(roles, masks, xs) if softmax.skips else None)

    def forward(moving: Moving, target: Hardware | None, *xs: Array) -> list[Array]:
        if target and not is_whole(target):
            return way(target, xs).forward(*xs, saves=bool(moving))
        return [way(target, xs).forward(*xs)[0] if target else plain(*xs), *unsaved(moving)]

    def backward(moving: Moving, target: Hardware, xs: Any, results: Any, cotangent: Array) -> Some:
        return way(target, xs).backward(moving, xs, cotangent, () if is_whole(target) else results)

    def unsaved(moving: Moving) -> list[Array]:
        saved = statistics(roles, softmax) if moving else []
        return [_jax.zeros(var.aval.update(dtype=F32, weak_type=False)) for var, _ in saved]

    return Route(plain, forward, backward, unsaved)


def _extents(roles: Roles, masks: Masks, xs: Sequence[Array]) -> Extents | None:
    """Returns the keys that each query needs, if leaving out the others may gain anything."""
    band, [keys, *more] = masks.band, roles.keys
    seen = band.end - band.first
    banded = seen.min() > 0 and seen.mean() <= 0.8 * keys.size
    if more or (not banded and masks.constant(masks.hiding)):
        return None
    if masks.constant([*masks.hiding, *masks.biases]):
        if band.plain or _jax.evaluate_now(lambda: masks.rows_in_blocks(None).ordinary.all()):
            return Extents(band.first, band.end)
        return None
    rows = masks.rows_in_blocks(xs)
    first, end = (
        jnp.where(rows.ordinary, rows.first, 0),
        jnp.where(rows.ordinary, rows.end, keys.size),
    )
    axes = zip([*roles.others, roles.queries], first.shape, strict=True)
    return Extents(
        first, jnp.broadcast_to(end, first.shape), tuple((a,) * (n > 1) for a, n in axes)
    )


def refusal(reason: str) -> ValueError:
    """Returns the error for `attention="cudnn"`."""
    return ValueError(
        f'attention="cudnn" cannot be had, because {reason}. Use attention="auto", which takes '
        "cuDNN where it can, or give this module its own policy."
    )
