"""What a program is being compiled for."""

import math
from typing import Any, NamedTuple

import jax
from jax._src import sharding_impls


class Hardware(NamedTuple):
    """A platform, and for CUDA the card's generation.

    Attributes:
        platform: Such as `"cuda"` or `"tpu"`.
        capability: The major compute capability: 7 for a T4, 8 for Ampere, 9 for Hopper, and 10
            or more for Blackwell. None where no card is known, as under `jax.export`.
        devices: How many devices the program runs on.
        unsharded: How many of them the compiler may still shard an op over.
        takes_kernels: Whether a library's kernel can be called, and told how to shard.
    """

    platform: str
    capability: int | None = None
    devices: int = 1
    unsharded: int = 1
    takes_kernels: bool = False


def lowering_hardware(platform: str | None, ctx: Any) -> Hardware:
    """Returns the hardware for which a lowering rule of `platform` is being called."""
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        sizes = (n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
        devices, left, named = axes.mesh.size, math.prod(sizes), False
    else:
        devices = left = axes.num_devices
        meshes = (x.sharding.mesh for x in ctx.avals_in)
        named = not any(mesh.explicit_axes and mesh.auto_axes for mesh in meshes)
    kernels = (left == 1 or named) and not module.lowering_parameters.for_export
    is_known = platform == "cuda" and module.backend is not None
    capability = _capability(module.backend.devices()) if is_known else None
    return Hardware(platform, capability, devices, left, kernels)


def default_hardware() -> Hardware:
    """Returns the hardware of JAX's default backend."""
    platform = {"gpu": "cuda", "tpu": "tpu"}.get(jax.default_backend(), "other")
    return Hardware(platform, _capability(jax.local_devices()), jax.device_count())


def _capability(devices: Any) -> int | None:
    """The oldest card decides. ROCm's devices give a name here, and others nothing."""
    majors = {str(getattr(device, "compute_capability", "")).split(".")[0] for device in devices}
    return min((int(major) for major in majors if major.isdigit()), default=None)
