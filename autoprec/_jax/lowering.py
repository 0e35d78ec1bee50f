"""Primitives that are lowered for the hardware at hand, and values typed for a mesh."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import ad_util, config, core, dispatch
from jax._src.interpreters import mlir
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive

from autoprec._jax.hardware import lowering_hardware
from autoprec._jax.jaxprs import split_closed, trace, without_dead_code
from autoprec._jax.types import AnyJaxpr, Array, Aval, Eqn

_BY_TARGET: dict[Primitive, Callable[..., Sequence[Any]]] = {}


def shown(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the program that readers see for an op of `lower_by_target`; none for any other."""
    if eqn.primitive not in _BY_TARGET:
        return []
    avals = tuple(var.aval for var in eqn.invars)
    with eqn.ctx.manager:
        return [_shown(eqn.primitive, avals, tuple(eqn.params.items()))]


@functools.lru_cache(maxsize=256)
def _shown(primitive: Primitive, avals: tuple[Any, ...], params: tuple[Any, ...]) -> Jaxpr:
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]  # Of a shard_map around it.
    with core.extend_axis_env_nd(axes), config._check_vma(any(x.mat.varying for x in avals)):
        closed = trace(functools.partial(_BY_TARGET[primitive], None, **dict(params)), avals)
        return split_closed(without_dead_code(closed))[0]


def lower_by_target(primitive: Primitive, fn: Callable[..., Sequence[Any]]) -> None:
    """Makes a primitive of several results run as `fn(target, *operands, **params)`.

    A target of None asks for the form that suits any platform, which is the one that reports read.
    """
    _BY_TARGET[primitive] = fn

    def lower(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
        target = lowering_hardware(
            platform or (ctx.platforms or ctx.module_context.platforms)[0], ctx
        )
        with jax.check_tracer_leaks(False):  # JAX's own lowering of cuDNN fails this check.
            return mlir.lower_fun(functools.partial(fn, target))(ctx, *operands, **params)

    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    mlir.register_lowering(primitive, functools.partial(lower, None))
    mlir.register_lowering(primitive, functools.partial(lower, "cuda"), platform="cuda")
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def evaluate_now(fn: Callable[[], Any]) -> Any:
    """Returns `fn()` as NumPy arrays, on one device, whatever is being traced or lowered."""
    x64 = jax.config.jax_enable_x64

    def run() -> Any:  # A new thread has no trace, no mesh and no autocast block.
        with jax.enable_x64(x64), jax.debug_infs(False), jax.debug_nans(False):
            return jax.device_get(jax.jit(fn)())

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
    if (
        value is None
        or isinstance(value, core.Tracer)
        or not getattr(value, "is_fully_addressable", True)
    ):
        return None
    aval = jax.typeof(value)
    return (
        None
        if any(aval.sharding.spec) or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        else value
    )


def with_constants(closed: AnyJaxpr, known: Mapping[int, Any]) -> Any:
    """Returns a jaxpr that holds the values of some of its inputs, and takes only the others."""
    jaxpr, consts = split_closed(closed)
    held = [*jaxpr.constvars, *(jaxpr.invars[i] for i in known)]
    inputs = [var for i, var in enumerate(jaxpr.invars) if i not in known]
    bare = Jaxpr(
        held, inputs, jaxpr.outvars, jaxpr.eqns, debug_info=jaxpr.debug_info.with_unknown_names()
    )
    return ClosedJaxpr(bare, [*consts, *known.values()])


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


def after(arrays: Sequence[Array], other: Any) -> tuple[list[Any], Any]:
    """Returns its arguments, so that XLA cannot read the arrays before it has `other`."""
    alike = {i: x for i, x in enumerate(arrays) if jax.typeof(x).mat == jax.typeof(other).mat}
    alike, other = lax.optimization_barrier((alike, other))
    return [alike.get(i, x) for i, x in enumerate(arrays)], other
