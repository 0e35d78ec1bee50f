"""A call that is traced when it is lowered, and so knows the hardware and which results are read.

The call, and each derivative of it, takes one equation until then. `jax.custom_vjp` could do
neither, and would give up forward mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config, core, dispatch
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe

import autoprec._jax.jaxprs as jaxprs
from autoprec._jax.hardware import lowering_hardware
from autoprec._jax.jaxprs import evaluate, nonzero, trace, without_dead_code
from autoprec._jax.lowering import lenient
from autoprec._jax.ops import compile_when_eager
from autoprec._jax.partitioning import with_some_devices
from autoprec._jax.types import AnyJaxpr, Array, Aval, Eqn, Jaxpr, Primitive, Some, is_inexact

# JAX tells a lowering of the devices only for primitives that ask, and then needs real ones.
_deferred_p, _on_devices_p = map(Primitive, ("autoprec_deferred", "autoprec_deferred_on_devices"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Deferred:
    """A function of arrays. Without rules, its backward pass saves only its operands.

    Attributes:
        name: What a jaxpr calls it.
        plain: The function, in ops that any transformation can go through. It holds no tracer.
        avals: The types of its results.
        lowered: `lowered(hardware, *args)` is a faster way to the same results.
        jvp: `jvp(args, dots)` gives its results and those of their tangents that are not zero.
        transposed: `transposed(args, cotangents)` gives the cotangents of its linear operands,
            from those of its results that are not zero.
        maps_rules: Whether to keep the rules under `vmap`, which maps all that they save.
        effects: Those of `plain`.
        on_devices: Whether it holds an op that `needs_devices`, such as a user's kernel.
    """

    name: str
    plain: Callable[..., Sequence[Array]]
    avals: Sequence[Aval]
    lowered: Callable[..., Sequence[Array]] | None = None
    jvp: Callable[[list[Array], Some], tuple[list[Array], Some]] | None = None
    transposed: Callable[[list[Array], Some], Some] | None = None
    maps_rules: bool = True
    effects: Any = core.no_effects
    on_devices: bool = False

    def __call__(self, *args: Array) -> list[Array]:
        return (_on_devices_p if self.on_devices else _deferred_p).bind(*args, call=self)

    def __repr__(self) -> str:
        return self.name

    def tangents(self, args: Sequence[Array], dots: Some) -> Some:
        """Returns the tangents of `plain`, from one call."""
        count, moving = len(args), list(dots)
        types = {i: x.to_tangent_aval() for i, x in enumerate(self.avals) if is_inexact(x)}

        def plain(*xs: Array) -> list[Array]:
            given = dict(zip(moving, xs[count:], strict=True))
            found = jaxprs.pushed(self.plain, xs[:count], given)[1]
            return [found[i] for i in types]

        def transposed(xs: list[Array], cotangents: Some) -> Some:
            """Straight from `plain`, since a `custom_vjp` in it has no tangent to differentiate."""
            seeded = [list(types)[i] for i in cotangents]

            def results(*args: Array) -> list[Array]:
                return [x for i, x in enumerate(self.plain(*args)) if i in seeded]

            def backward(*xs: Array) -> list[Array]:
                return [*jaxprs.pulled(results, xs[:count], moving)[1]([*xs[count:]])[0].values()]

            grads = Deferred(self.name, backward, [jax.typeof(xs[i]).to_ct_aval() for i in moving])
            return dict(enumerate(grads(*xs[:count], *cotangents.values()), count))

        call = Deferred(self.name, plain, list(types.values()), transposed=transposed)
        return dict(zip(types, call(*args, *dots.values()), strict=True))


def needs_devices(closed: AnyJaxpr) -> bool:
    """Returns whether a program has an op that can only be lowered for a concrete mesh."""
    return dispatch.jaxpr_has_prim_requiring_devices(jaxprs.split_closed(closed)[0])


def shown(eqn: Eqn) -> list[Jaxpr]:
    """Returns the plain program of a deferred call, and none for any other op."""
    if eqn.primitive not in (_deferred_p, _on_devices_p):
        return []
    with eqn.ctx.manager:
        return [_shown(eqn.params["call"], tuple(var.aval for var in eqn.invars))]


@functools.lru_cache(maxsize=256)
def _shown(call: Deferred, avals: tuple[Aval, ...]) -> Jaxpr:
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]  # Of a shard_map around it.
    with core.extend_axis_env_nd(axes), config._check_vma(any(x.mat.varying for x in avals)):
        return jaxprs.split_closed(without_dead_code(trace(call.plain, avals)))[0]


def _jvp(args: Any, tangents: Any, *, call: Deferred) -> tuple[list[Array], list[Array]]:
    rule = call.jvp or (lambda args, dots: (call(*args), call.tangents(args, dots)))
    out, moved = rule(list(args), nonzero(tangents))
    return out, [moved.get(i, ad.Zero(x.to_tangent_aval())) for i, x in enumerate(call.avals)]


def _transpose(cotangents: Any, *args: Any, call: Deferred) -> list[Array]:
    linear = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(args) if i not in linear}
    live = nonzero(cotangents)
    places, seeded, count = list(known), list(live), len(args)

    def filled(given: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(places, given, strict=False))
        return [ad.zeros_like_aval(linear[i]) if i in linear else arrays[i] for i in range(count)]

    def plain(*xs: Array) -> list[Array]:
        def results(*args: Array) -> list[Array]:
            return [x for i, x in enumerate(call.plain(*args)) if i in seeded]

        return [*jaxprs.pulled(results, filled(xs), linear)[1]([*xs[len(places) :]])[0].values()]

    grads: Some = {}
    if live and call.transposed:
        grads = call.transposed(filled([*known.values()]), live)
    elif live:
        backward = Deferred(call.name, plain, [aval.to_ct_aval() for aval in linear.values()])
        grads = dict(zip(linear, backward(*known.values(), *live.values()), strict=True))
    return [grads.get(i) if i in linear else None for i in range(count)]


def _batch(axis: Any, args: Any, dims: Any, *, call: Deferred) -> tuple[list[Array], list[Any]]:
    if all(dim is None for dim in dims):
        return call(*args), [None] * len(call.avals)
    faster: Any = call.lowered
    vmap: Any = functools.partial(jax.vmap, spmd_axis_name=axis.spmd_name)

    def lowered(hardware: Any, *args: Array) -> Sequence[Array]:
        return vmap(functools.partial(faster, hardware), tuple(dims))(*args)

    def jvp(args: list[Array], dots: Some) -> tuple[list[Array], Some]:
        return vmap(call.jvp, ([*dims], {i: dims[i] for i in dots}))(args, dots)

    def transposed(args: list[Array], cotangents: Some) -> Some:
        grads = vmap(call.transposed, ([*dims], 0))(args, cotangents).items()
        return {i: x.sum(0) if dims[i] is None else jnp.moveaxis(x, 0, dims[i]) for i, x in grads}

    avals = [core.unmapped_aval(axis.size, 0, x, axis.explicit_mesh_axis) for x in call.avals]
    rules: Any = [call.lowered and lowered, call.jvp and jvp, call.transposed and transposed]
    mapped = Deferred(call.name, vmap(call.plain, tuple(dims)), avals, *rules * call.maps_rules)
    mapped = dataclasses.replace(mapped, effects=call.effects, on_devices=call.on_devices)
    return mapped(*args), [0] * len(avals)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Eqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes an argument before it.
    call, kept = eqn.params["call"], [i for i, wanted in enumerate(used) if wanted]
    if all(used) or not kept or call.lowered:
        return [bool(kept)] * len(eqn.invars), eqn if kept else None

    def some(items: Sequence[Any]) -> list[Any]:
        return [items[i] for i in kept]

    def jvp(args: list[Array], dots: Some) -> tuple[list[Array], Some]:
        out, moved = call.jvp(args, dots)
        return some(out), {new: moved[old] for new, old in enumerate(kept) if old in moved}

    def transposed(args: list[Array], cotangents: Some) -> Some:
        return call.transposed(args, {kept[i]: x for i, x in cotangents.items()})

    rules: Any = {"jvp": call.jvp and jvp, "transposed": call.transposed and transposed}
    fewer = dataclasses.replace(
        call, plain=lambda *xs: some(call.plain(*xs)), avals=some(call.avals), **rules
    )
    return [True] * len(eqn.invars), eqn.replace(outvars=some(eqn.outvars), params={"call": fewer})


def _lower(platform: str | None, ctx: Any, *operands: Any, call: Deferred) -> Any:
    def run(*args: Array) -> Sequence[Array]:
        if call.lowered:
            return call.lowered(lowering_hardware(platform, ctx), *args)
        return evaluate(without_dead_code(trace(call.plain, [*map(jax.typeof, args)])), args)

    with lenient(), jax.check_tracer_leaks(False):  # JAX's own lowering of cuDNN fails this check.
        return mlir.lower_fun(run)(with_some_devices(ctx), *operands)


for _p in (_deferred_p, _on_devices_p):
    _p.multiple_results = True
    compile_when_eager(_p)
    _p.def_effectful_abstract_eval(lambda *_, call: (call.avals, call.effects))
    ad.primitive_jvps[_p] = _jvp
    ad.primitive_transposes[_p] = _transpose
    batching.fancy_primitive_batchers[_p] = _batch
    pe.dce_rules[_p] = _prune
    for _platform in (None, "cuda"):
        mlir.register_lowering(_p, functools.partial(_lower, _platform), platform=_platform)
dispatch.prim_requires_devices_during_lowering.add(_on_devices_p)
