"""Plants probes around each matmul of a traced program, for the float32 run to read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from autoprec._formats.matmul import Format, Matmul
from autoprec._jax import Primitive
from autoprec._policy.dtypes import F32
from autoprec._reports.audit.fp8 import run_first_step
from autoprec._reports.place import AsWritten


@dataclasses.dataclass(frozen=True, eq=False)
class Probed:
    """One traced matmul, and the format that the policy chose for it."""

    op: str
    format: Format


# Returns its first operand. Its `role` is "lhs", "rhs" or "result", and `gradient` says whether
# it sits on the derivative of that value. On a result it also reads (lhs, rhs, error).
probe_p = Primitive("autoprec_probe")


def probed_matmul(format: Format, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Returns the exact product, and shows a probe how far `format`'s product lies from it."""
    probed = Probed(matmul.primitive.name, format)
    lhs = probe_p.bind(lhs, probed=probed, role="lhs", gradient=False)
    rhs = probe_p.bind(rhs, probed=probed, role="rhs", gradient=False)
    exact = matmul.bind(lhs, rhs, F32, jax.lax.Precision.HIGHEST)
    lhs, rhs, target = jax.lax.stop_gradient((lhs, rhs, exact))
    with jax.named_scope(AsWritten("as_written")):
        narrow = run_first_step(format, matmul, lhs, rhs)
    seen = jax.lax.stop_gradient((lhs, rhs, narrow.astype(F32) - target))
    dtype = narrow.dtype
    return probe_p.bind(exact, *seen, probed=probed, role="result", gradient=False, dtype=dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    out, tangent = probe_p.bind(*primals, **params), tangents[0]
    if isinstance(tangent, ad.Zero):
        return out, tangent
    return out, probe_p.bind(tangent, **{**params, "gradient": True})


def _transpose(cotangent: Any, _: Any, **params: Any) -> list[Any]:
    return [cotangent if isinstance(cotangent, ad.Zero) else probe_p.bind(cotangent, **params)]


probe_p.def_impl(lambda x, *seen, **params: x)
probe_p.def_abstract_eval(lambda x, *seen, **params: x)
mlir.register_lowering(probe_p, lambda ctx, x, *seen, **params: [x])
ad.primitive_jvps[probe_p] = _jvp
ad.primitive_transposes[probe_p] = _transpose
batching.fancy_primitive_batchers[probe_p] = lambda axis, args, dims, **params: (
    probe_p.bind(*args, **params),
    dims[0],
)
