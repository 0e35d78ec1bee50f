"""Runs cuDNN's forward and backward kernels on any batch dimensions and sharding."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._passes.attention.cudnn.launch import DIMS, SHAREABLE, Arrays, Options, launch
from autoprec._passes.attention.kernel import repeated


def forward(devices: int, options: Options, arrays: Arrays, *, training: bool) -> list[jax.Array]:
    """Returns the result, and in training each row's log-sum-exp."""
    run = functools.partial(_jax.cudnn_forward, training=training)
    results = ["out", "lse"] if training else ["out"]
    return _run(run, devices, options, _with_whole_heads(devices, arrays), results)


def with_result(
    devices: int, options: Options, arrays: Arrays, out: jax.Array, lse: jax.Array
) -> jax.Array:
    """Returns `out`, as a function of the arrays whose gradient cuDNN computes."""
    moved: list[str] = []

    def remember(arrays: Any) -> tuple[jax.Array, Arrays]:
        moved.extend(("q", "k", "v", "bias")[: 3 + ("bias" in arrays and arrays["bias"].perturbed)])
        return out, {name: x.value for name, x in arrays.items()}

    def backward(arrays: Arrays, cotangent: jax.Array) -> tuple[dict[str, Any]]:
        run = functools.partial(_jax.cudnn_backward, bias_gradient="bias" in moved)
        given = {**arrays, "out": out, "lse": lse, "cotangent": cotangent}
        grads = dict(zip(moved, _run(run, devices, options, given, moved), strict=True))
        typed = {name: _jax.typed_like(x, jax.typeof(arrays[name])) for name, x in grads.items()}
        return (dict.fromkeys(arrays) | typed,)

    result = jax.custom_vjp(lambda _: out)
    result.defvjp(remember, backward, symbolic_zeros=True)
    return result(_with_whole_heads(devices, arrays))


def _with_whole_heads(devices: int, arrays: Arrays) -> Arrays:
    """However the heads are sharded, each device must have whole heads of the keys."""
    arrays, heads, shared = dict(arrays), arrays["q"].shape[-2], arrays["k"].shape[-2]
    repeats = math.lcm(shared, math.gcd(heads, devices)) // shared
    if "spans" in arrays and arrays["spans"].shape[-2] > 1 and heads > shared:
        repeats = repeats if _jax.cudnn_offsets_grouped_keys() else heads // shared
    if shared == 1 and any((sharding := jax.typeof(arrays["q"]).sharding).spec):
        for name in "kv":  # Sharded from the start, or else the gradient would be gathered.
            *rest, _, width = arrays[name].shape
            arrays[name] = jnp.broadcast_to(
                arrays[name], (*rest, repeats, width), out_sharding=sharding
            )
    elif repeats > 1:
        arrays |= {name: repeated(arrays[name], repeats) for name in "kv"}
    return dict(zip(arrays, _jax.varying_alike(*arrays.values()), strict=True))


def _run(
    kernel: Callable[..., Any], devices: int, options: Options, arrays: Arrays, results: list[str]
) -> list[jax.Array]:
    """Runs a kernel whose results are shaped and sharded like the arrays named in `results`."""
    local = functools.partial(launch, kernel, options, results)

    @jax.custom_batching.custom_vmap
    def run(arrays: Arrays) -> list[jax.Array]:
        if devices == 1 and not jax.typeof(arrays["q"]).sharding.mesh.explicit_axes:
            return local(arrays)
        return _partitioned(local, arrays, results)

    @run.def_vmap
    def _(size: int, mapped: Any, arrays: Arrays) -> tuple[list[jax.Array], list[bool]]:
        def batched(name: str, x: jax.Array) -> jax.Array:
            if mapped[0][name]:
                return x
            shared = name in SHAREABLE and name not in results
            return jnp.broadcast_to(x, (1 if shared else size, *x.shape))

        return run({name: batched(name, x) for name, x in arrays.items()}), [True] * len(results)

    return run(arrays)


def _partitioned(local: Callable[..., Any], arrays: Arrays, results: list[str]) -> list[jax.Array]:
    """JAX's own rule fails unless all operands are sharded alike, and only by batch and head."""
    q, k, names = arrays["q"], arrays["k"], ["q", *sorted(arrays.keys() - {"q"})]
    batch, group = [f"b{i}" for i in range(q.ndim - 3)], q.shape[-2] // k.shape[-2]
    heads = "k" if group == 1 else "g" if k.shape[-2] == 1 else "(k g)"
    free = {**dict(zip(batch, batch, strict=True)), heads: "heads", "k": "heads"}
    shapes = {name: x.shape for name, x in arrays.items()}
    shapes |= {"out": q.shape, "lse": (*q.shape[:-3], q.shape[-2], q.shape[-3])}

    def dims(name: str) -> list[str]:
        spelt = [heads if dim == "n" else dim for dim in (*batch, *DIMS[name])]
        pairs = enumerate(zip(spelt, shapes[name], strict=True))
        return [dim if size > 1 else f"{name}{i}" for i, (dim, size) in pairs]

    def shard(psum: Callable[..., Any], *given: jax.Array) -> list[jax.Array]:
        out = local(dict(zip(names, given, strict=True)))
        if "bias" in results:
            out[3] = psum(out[3], [free[x] for x in (*batch, heads) if x not in dims("bias")])
        return out

    sides = [*map(dims, names)], [*map(dims, results)]
    sizes = {"g": group} if heads == "(k g)" else {}
    return _jax.on_each_shard(shard, [arrays[name] for name in names], sides, free, sizes)
