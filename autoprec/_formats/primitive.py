"""The primitive behind multi-pass and quantised matmuls.

Differentiating through a split or a cast to FP8 ruins the gradient, so these formats need rules
of their own. `jax.custom_vjp` would give up forward mode, and could not choose by platform.
One equation stands for one matmul. Its `jaxpr` parameter shows readers what it runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import ad_checkpoint
from jax.interpreters import ad, batching, mlir, partial_eval

from autoprec import _jax
from autoprec._formats.bilinear import Bilinear
from autoprec._jax import AnyJaxpr, Array, Aval, Eqn, Primitive, Var


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """One matmul, `op`, in one format. Hashable, since it is a parameter of the primitive."""

    op: Bilinear

    def evaluate(self, operands: Sequence[jax.Array], hardware: _jax.Hardware | None) -> jax.Array:
        """Returns the product as `hardware` computes it. None asks for the form readers see."""
        raise NotImplementedError

    def tangent(self) -> Self:
        """Returns the rule for this product with a tangent in place of one operand."""
        return self

    def transposed(self, side: int, aval: Aval) -> Self:
        """Returns the rule for the cotangent of one operand, whose type is `aval`."""
        return dataclasses.replace(self, op=self.op.transposed(side, aval))

    def mapped(self, dims: tuple[int | None, ...]) -> Self:
        """Returns the rule for operands that `vmap` maps over `dims`."""
        return dataclasses.replace(self, op=self.op.mapped(dims))


matmul_p = Primitive("autoprec_matmul")


def product(rule: Rule, *operands: jax.Array) -> jax.Array:
    """Returns `rule`'s product of the first two operands. Later ones have no derivative."""
    return matmul_p.bind(*operands, rule=rule, jaxpr=_shown.trace(rule, *operands).jaxpr)


@functools.partial(jax.jit, static_argnums=0)  # A model has many matmuls of few shapes.
def _shown(rule: Rule, *operands: jax.Array) -> jax.Array:
    return rule.evaluate(operands, None)


def _lower(platform: str, ctx: Any, *operands: Any, rule: Rule, jaxpr: AnyJaxpr) -> Any:
    hardware = _jax.lowering_hardware(platform, ctx)
    evaluate = mlir.lower_fun(lambda *xs: rule.evaluate(xs, hardware), multiple_results=False)
    return evaluate(ctx, *operands)


def _expand(*operands: jax.Array, rule: Rule, jaxpr: AnyJaxpr) -> jax.Array:
    """JAX 0.12 expands ops with unreduced shardings before it lowers them for a platform."""
    return rule.evaluate(operands, _jax.default_hardware())


def _jvp(operands: Any, tangents: Any, *, rule: Rule, jaxpr: AnyJaxpr) -> tuple[jax.Array, Any]:
    out = matmul_p.bind(*operands, rule=rule, jaxpr=jaxpr)
    terms = [
        product(rule.tangent(), *operands[:side], tangent, *operands[side + 1 :])
        for side, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, ad.Zero)
    ]
    return out, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


def _transpose(cotangent: Array, *operands: Any, rule: Rule, jaxpr: AnyJaxpr) -> list[Any]:
    results: list[Any] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return results
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[side].aval
    if aval.sharding.spec.unreduced or aval.mat.unreduced:
        aval = aval.to_ct_aval()  # This was the cotangent's type. The operand's is its mirror.
    known = [*operands[:side], cotangent.astype(aval.dtype), *operands[side + 1 :]]
    # A user's custom_jvp rule can pass a tangent as the weight, which labels a delayed matmul.
    known[2:] = [known[side] if ad.is_undefined_primal(x) else x for x in known[2:]]
    results[side] = product(rule.transposed(side, aval), *known)
    return results


def _batch(operands: Any, dims: Any, *, rule: Rule, jaxpr: AnyJaxpr) -> tuple[jax.Array, Any]:
    if dims[0] is None and dims[1] is None:
        size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        operands = [jnp.broadcast_to(operands[0], (size, *operands[0].shape)), *operands[1:]]
        dims = [0, *dims[1:]]
    return product(rule.mapped(tuple(dims)), *operands), 0


def _save_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], eqn: Eqn
) -> tuple[Any, ...]:
    """Lets `jax.checkpoint` policies such as `dots_saveable` judge us as the dot that we hold."""
    needed = [x for x, p in zip(eqn.invars, present, strict=True) if isinstance(x, Var) and not p]
    if any(unknown):
        return None, eqn, [True], [True], needed
    dot = next((e for e in eqn.params["jaxpr"].eqns[::-1] if "precision" in e.params), eqn)
    verdict = policy(dot.primitive, *(x.aval for x in dot.invars), **dot.params)
    if not verdict or verdict is ad_checkpoint.Recompute:
        return eqn, eqn, [False], [True], needed
    return eqn, None, [False], [False], []


matmul_p.to_lojax = _expand  # type: ignore[method-assign,assignment,unused-ignore]
_jax.compile_when_eager(matmul_p)
matmul_p.def_abstract_eval(lambda *avals, rule, jaxpr: jaxpr.out_avals[0])
ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[matmul_p] = _save_or_recompute
mlir.register_lowering(matmul_p, functools.partial(_lower, "other"))
for _platform in ("cuda", "rocm", "tpu"):
    mlir.register_lowering(matmul_p, functools.partial(_lower, _platform), platform=_platform)
