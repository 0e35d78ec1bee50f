"""A value that XLA:CPU gets in another way than an accelerator does. See `keeping`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_on_cpu_p = Primitive("autoprec_on_cpu")
_on_cpu_p.multiple_results = True


def on_cpu(values: Sequence[Any], fn: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """Returns `values`, or `fn(operands)` on a CPU. They must agree but for a rounding.

    `lax.platform_dependent` is a cond, which would save the operands of both sides again for a
    second derivative, and which reports would count twice.
    """
    return list(_on_cpu_p.bind(*values, *operands, fn=fn, count=len(values)))


def _first(*args: Any, fn: Any, count: int) -> Sequence[Any]:
    return args[:count]


def _lower_for_cpu(ctx: Any, *args: Any, fn: Any, count: int) -> Any:
    return mlir.lower_fun(lambda *xs: fn(list(xs[count:])))(ctx, *args)


def _jvp(primals: Any, tangents: Any, *, fn: Any, count: int) -> tuple[Any, Any]:
    return _on_cpu_p.bind(*primals, fn=fn, count=count), list(tangents[:count])


def _batch(args: Any, dims: Any, *, fn: Any, count: int) -> tuple[Any, Any]:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    front = functools.partial(jax.vmap, lambda x: x, axis_size=size)
    values = [front(in_axes=dim)(x) for x, dim in zip(args[:count], dims, strict=False)]
    mapped = jax.vmap(fn, (list(dims[count:]),), axis_size=size)
    return on_cpu(values, mapped, args[count:]), [0] * count


_on_cpu_p.def_impl(_first)  # Op by op, nothing drops a rounding.
_on_cpu_p.def_abstract_eval(_first)
ad.primitive_jvps[_on_cpu_p] = _jvp
batching.primitive_batchers[_on_cpu_p] = _batch
mlir.register_lowering(_on_cpu_p, lambda ctx, *args, **params: _first(*args, **params))
mlir.register_lowering(_on_cpu_p, _lower_for_cpu, platform="cpu")
