"""Runs cuDNN's forward and backward kernels on any batch dimensions, length and sharding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from autoprec import _jax
from autoprec._passes.attention.kernel import Call, padded, repeated

WIDEST = 256  # On Hopper. Other GPUs take heads of up to 128.

# The last dimensions of each array: queries, keys, heads of either, and features.
_DIMS = {"q": "tnd", "k": "skd", "v": "skd", "bias": "nts", "mask": "nts"}
_DIMS |= {"out": "tnd", "lse": "nt", "cotangent": "tnd"}
_INPUTS = ("q", "k", "v", "bias", "mask")

Arrays = dict[str, jax.Array]


def obstacle(target: _jax.Hardware, width: int) -> str:
    """Returns why cuDNN cannot run heads of this size there, or nothing."""
    if target.platform != "cuda":
        return f"the program is compiled for {target.platform}"
    if not target.takes_kernels:
        return "the program is being exported, or its mesh has axes of several kinds"
    widest = _jax.cudnn_widest_head()
    if not widest:
        return "it needs cuDNN and a GPU of the Ampere generation or later"
    return f"this GPU takes heads of up to {widest} features" if width > widest else ""


def forward(devices: int, call: Call, *, training: bool) -> list[jax.Array]:
    """Returns the result, and in training each row's log-sum-exp."""
    run = functools.partial(_jax.cudnn_forward, training=training)
    results = ["out", "lse"] if training else ["out"]
    return _run(run, devices, call.options, _named(devices, call.arrays), results)


def with_result(devices: int, call: Call, out: jax.Array, lse: jax.Array) -> jax.Array:
    """Returns `out`, as a function of the call's arrays whose gradient cuDNN computes."""
    arrays, options = _named(devices, call.arrays), call.options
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
    return result(arrays)


def _named(devices: int, given: Sequence[Any]) -> Arrays:
    arrays = {name: x for name, x in zip(_INPUTS, given, strict=True) if x is not None}
    # However the heads are sharded, each device must have whole heads of the keys.
    heads, shared = arrays["q"].shape[-2], arrays["k"].shape[-2]
    repeats = math.lcm(shared, math.gcd(heads, devices)) // shared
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
    kernel: Callable[..., Any], devices: int, options: Any, arrays: Arrays, results: list[str]
) -> list[jax.Array]:
    """Runs a kernel whose results are shaped and sharded like the arrays named in `results`."""
    local = functools.partial(_on_one_device, kernel, options, results)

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
            shared = name in ("bias", "mask") and name not in results
            return jnp.broadcast_to(x, (1 if shared else size, *x.shape))

        return run({name: batched(name, x) for name, x in arrays.items()}), [True] * len(results)

    return run(arrays)


def _partitioned(local: Callable[..., Any], arrays: Arrays, results: list[str]) -> list[jax.Array]:
    """JAX's own rule fails unless all operands are sharded alike, and only by batch and head."""
    q, k, names = arrays["q"], arrays["k"], sorted(arrays)
    batch, dtype = [f"b{i}" for i in range(q.ndim - 3)], q.dtype
    shapes = {name: x.shape for name, x in arrays.items()}
    shapes |= {"out": q.shape, "lse": (*q.shape[:-3], q.shape[-2], q.shape[-3])}

    def dims(name: str) -> list[str]:
        pairs = enumerate(zip([*batch, *_DIMS[name]], shapes[name], strict=True))
        return [dim if size > 1 else f"{name}{i}" for i, (dim, size) in pairs]

    def divide(mesh: Any, spec: Any) -> tuple[Any, ...]:
        """Returns what each device runs and all the shardings, given how the queries are split."""
        split = dict(zip(dims("q"), spec, strict=False))
        split = {dim: split.get(dim) for dim in (*batch, "n")} | {"k": split.get("n")}

        def sharding(name: str) -> Any:
            return jax.NamedSharding(mesh, jax.P(*map(split.get, dims(name))))

        def shard(arrays: Arrays) -> list[jax.Array]:
            out = local(arrays)
            if "bias" in results:
                over = jax.tree.leaves([split[d] for d in (*batch, "n") if d not in dims("bias")])
                out[3] = lax.psum(out[3].astype(jnp.float32), tuple(over)).astype(dtype)
            return out

        return shard, list(map(sharding, results)), ({name: sharding(name) for name in names},)

    if (typed := jax.typeof(q).sharding).mesh.explicit_axes:
        shard, *shardings = divide(typed.mesh, typed.spec)
        out, given = jax.tree.map(lambda x: x.spec, shardings)
        call = jax.shard_map(shard, mesh=typed.mesh, in_specs=given, out_specs=out, check_vma=False)
        return call(*jax.sharding.reshard((arrays,), shardings[1]))

    def partition(mesh: Any, given: Any, _: Any) -> tuple[Any, ...]:
        return mesh, *divide(mesh, given[0]["q"].sharding.spec)

    group = q.shape[-2] // k.shape[-2]
    factors = {"n": "(k g)" if group > 1 else "k"}
    sides = (
        ", ".join(" ".join(factors.get(dim, dim) for dim in dims(name)) for name in side)
        for side in (names, results)
    )
    call = custom_partitioning(lambda arrays: local(arrays))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=" -> ".join(sides),
        **({"g": group} if group > 1 else {}),
    )
    return call(arrays)


def _on_one_device(
    kernel: Callable[..., Any], options: Any, results: list[str], arrays: Arrays
) -> list[jax.Array]:
    """cuDNN needs one batch dimension, even lengths and a multiple of 8 features."""
    *batch, queries, _, width = arrays["q"].shape
    keys, count = arrays["k"].shape[-3], math.prod(batch)
    real = {"t": queries, "s": keys, "d": width}
    sizes = {"t": queries + queries % 2, "s": keys + keys % 2, "d": width + -width % 8}

    def fitted(name: str, x: jax.Array) -> jax.Array:
        tail = x.shape[len(batch) :]
        if math.prod(x.shape[: len(batch)]) > 1:
            x = jnp.broadcast_to(x, (*batch, *tail))
        dims = enumerate(_DIMS[name], -len(tail))
        return padded(x.reshape(-1, *tail), {i: sizes[dim] for i, dim in dims if dim in sizes})

    def restored(name: str, x: jax.Array) -> jax.Array:
        x = x[(..., *(slice(real.get(dim)) for dim in _DIMS[name]))]
        x = x.reshape(*(batch if len(x) == count else [1] * len(batch)), *x.shape[1:])
        if name != "bias":
            return x
        return x.sum([i for i, n in enumerate(arrays[name].shape) if n == 1], keepdims=True)

    if keys % 2 and not options.get("is_causal"):
        options = {**options, "key_value_seq_lengths": jnp.full(count, keys, jnp.int32)}
    out = kernel(**{name: fitted(name, x) for name, x in arrays.items()}, **options)
    return list(map(restored, results, out))
