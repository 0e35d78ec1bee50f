"""Constants that a pass reads by value, and values typed for a mesh."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import ad_util, core
from jax._src.interpreters import partial_eval as pe
from jax.experimental.layout import Layout, with_layout_constraint

from autoprec._jax.jaxprs import split_closed
from autoprec._jax.types import AnyJaxpr, Array, Aval, ClosedJaxpr, Eqn, is_inexact


def evaluate_now(fn: Callable[[], Any]) -> Any:
    """Returns `fn()` as NumPy arrays, on one device, whatever is being traced or lowered."""
    return elsewhere(lambda: jax.device_get(jax.jit(fn)()))


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """Turns off the checks that a user may ask for of their own code, while ours is traced."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_key_reuse(False),
    ):
        yield


def elsewhere(fn: Callable[[], Any]) -> Any:
    """Returns `fn()`, outside of every trace, mesh and autocast block."""
    x64 = jax.config.jax_enable_x64

    def run() -> Any:  # A new thread has none of those. What it runs is not the user's program.
        checks = jax.debug_infs(False), jax.debug_nans(False), jax.no_execution(False)
        with jax.enable_x64(x64), checks[0], checks[1], checks[2], lenient():
            return fn()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def without_mesh(closed: AnyJaxpr) -> Any:
    """Returns a flat jaxpr with the same variables, whose ops shard nothing. See `evaluate_now`."""

    def bare(eqn: Eqn) -> Any:
        if eqn.primitive.name in ("pvary", "reshard", "sharding_constraint"):
            return eqn.replace(primitive=lax.copy_p, params={}, effects=core.no_effects)
        return eqn.replace(
            params={k: None if "sharding" in k else v for k, v in eqn.params.items()}
        )

    jaxpr, consts = split_closed(closed)
    return ClosedJaxpr(jaxpr.replace(eqns=list(map(bare, jaxpr.eqns))), consts)


def known_array(value: Any) -> Any:
    """Returns the array of numbers that `value` is or stands for, if it is here to be read."""
    while isinstance(value, pe.DynamicJaxprTracer):
        value = value.get_const()
    if value is None or isinstance(value, core.Tracer):
        return None
    aval, is_here = jax.typeof(value), getattr(value, "is_fully_addressable", True)
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    return value if is_here and not is_key and not any(aval.sharding.spec) else None


def zeros(aval: Aval) -> Any:
    """Returns zeros of exactly this type, with its sharding and the axes that it varies over."""
    return ad_util.zeros_like_aval(aval)


def typed_like(array: Array, aval: Aval) -> Any:
    """Returns `array`, sharded and varying as `aval` is."""
    if jax.typeof(array).sharding.spec != aval.sharding.spec and aval.sharding.mesh.explicit_axes:
        array = jax.sharding.reshard(array, aval.sharding)
    return core.pvary(array, tuple(aval.mat.varying - jax.typeof(array).mat.varying))


def varying_alike(*arrays: Array) -> Sequence[Any]:
    """Returns the arrays, each varying over every axis of a `shard_map` that one of them does."""
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))
    return [core.pvary(x, tuple(varying - jax.typeof(x).mat.varying)) for x in arrays]


def row_major(tree: Any, devices: int) -> Any:
    """Returns the arrays, so that XLA lays out each of the large ones as its shape reads.

    It would do so around a kernel, but not around a branch that holds one.
    """
    if devices > 1 and jax.__version_info__ < (0, 12, 1):  # It would gather the arrays for that.
        return tree

    def pinned(x: Array) -> Array:
        layout = Layout(tuple(range(x.ndim)))
        return with_layout_constraint(x, layout) if is_inexact(x) and x.ndim > 2 else x

    return jax.tree.map(pinned, tree)


def after(arrays: Sequence[Array], other: Any) -> tuple[list[Any], Any]:
    """Returns its arguments, so that XLA cannot read the arrays before it has `other`."""
    alike = {i: x for i, x in enumerate(arrays) if jax.typeof(x).mat == jax.typeof(other).mat}
    alike, other = lax.optimization_barrier((alike, other))
    return [alike.get(i, x) for i, x in enumerate(arrays)], other
