"""Makes a scan sum the gradient of a 16-bit array that all its steps share in float32."""

import functools
from typing import Any

import jax
from jax import lax

from autoprec import _jax
from autoprec._cast.op import Op
from autoprec._cast.values import cast, standing_in
from autoprec._jax import Array
from autoprec._policy.dtypes import F32, NARROW


def positions(op: Op) -> tuple[int, ...]:
    """Returns which of an op's operands are such arrays, and may have a gradient."""
    if op.primitive.name != "scan" or op.params["length"] == 1 or not op.site.is_plain:
        return ()
    shared = op.operands[: _jax.scan_arity(op.params)[0]]
    return tuple(i for i, x in enumerate(shared) if x.dtype in NARROW and _jax.is_tracer(x.data))


def scan(op: Op, shared: tuple[int, ...], *arrays: Array) -> list[Array]:
    """Binds a scan whose steps read the same arrays, with the derivative of a float32 copy."""
    return _scan(op.primitive, tuple(op.params.items()), shared, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # For JAX's caches.
def _scan(primitive: Any, params: Any, shared: tuple[int, ...], *arrays: Array) -> list[Array]:
    eqn = _jax.equation(primitive, dict(params), [*map(jax.typeof, arrays)], [])
    copies = {i: (lax.stop_gradient(arrays[i]), cast(arrays[i], F32)) for i in shared}

    def step(inputs: list[Any], *_: Any) -> tuple[list[Array], None]:
        read = {i: standing_in(x, cast(wide, x.dtype)) for i, (x, wide) in copies.items()}
        return _jax.evaluate(eqn.params["jaxpr"], _jax.swapped(inputs, read)), None

    return _jax.rebind(eqn, [step], arrays)[0]
