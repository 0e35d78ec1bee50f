"""What a program is being compiled for."""

from typing import Any, NamedTuple

import jax


class Hardware(NamedTuple):
    """A platform, and for CUDA the card's generation.

    Attributes:
        platform: `"cuda"`, `"rocm"`, `"tpu"` or `"other"`.
        capability: The major compute capability: 7 for a T4, 8 for Ampere, 9 for Hopper, and 10
            or more for Blackwell. None where no card is known, as under `jax.export`.
        devices: How many devices the program runs on.
    """

    platform: str
    capability: int | None = None
    devices: int = 1


def lowering_hardware(platform: str, ctx: Any) -> Hardware:
    """Returns the hardware for which a lowering rule of `platform` is being called."""
    backend, axes = ctx.module_context.backend, ctx.module_context.axis_context
    devices = axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices
    is_known = platform == "cuda" and backend is not None
    return Hardware(platform, _capability(backend.devices()) if is_known else None, devices)


def default_hardware() -> Hardware:
    """Returns the hardware of JAX's default backend."""
    platform = {"gpu": "cuda", "tpu": "tpu"}.get(jax.default_backend(), "other")
    return Hardware(platform, _capability(jax.local_devices()), jax.device_count())


def _capability(devices: Any) -> int | None:
    """The oldest card decides. ROCm's devices give a name here, and others nothing."""
    majors = {str(getattr(device, "compute_capability", "")).split(".")[0] for device in devices}
    return min((int(major) for major in majors if major.isdigit()), default=None)
