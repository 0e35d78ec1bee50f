"""The safety list: how each primitive runs under autocast, and why."""

import dataclasses
from typing import Any

from jax.extend.core import Primitive

from autoprec import _jax
from autoprec._policy.dtypes import squash, suggest

COMPUTE, FULL, ACTIVATION, KEEP = RULES = ("compute", "full", "activation", "keep")

# What an op is, as far as the engine cares.
POINTWISE = "pointwise"  # Its derivative needs its operands.
SUM = "sum"  # Adds its operands, like a residual connection.
LINEAR = "linear"  # Pointwise, and its derivative needs nothing saved.
REDUCTION = "reduction"
MOVE = "move"  # Rearranges values without arithmetic.
REPEAT = "repeat"  # May copy one value to many places, so its derivative is a sum.
CAST = "cast"
MATMUL = "matmul"
CALL = "call"  # Holds a program, which is rewritten in turn.
OTHER = "other"

LINEAR_KINDS = frozenset((SUM, LINEAR, MOVE, REPEAT, CAST))
CHEAP_KINDS = LINEAR_KINDS | {POINTWISE, REDUCTION}  # The backward pass may recompute these.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of the safety list."""

    rule: str
    kind: str
    why: str


def _rows(rule: str, kind: str, names: str, why: str) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), Entry(rule, kind, why))


UNLISTED = Entry(KEEP, OTHER, "not on the safety list")

SAFETY_LIST: dict[str, Entry] = {
    **_rows(COMPUTE, MATMUL, "dot_general ragged_dot_general conv_general_dilated",
            "matrix units are fastest on narrow operands, and they accumulate in float32"),

    **_rows(FULL, POINTWISE, "exp exp2 expm1 exp2m1 sinh cosh",
            "float16 overflows once the input passes about 11.09, and input error is amplified"),
    **_rows(FULL, POINTWISE, "log log2 log1p log2p1",
            "losses take it of values that underflow 16 bits or lie very near 1"),
    **_rows(FULL, POINTWISE, "pow integer_pow square one_minus_square polynomial",
            "squares overflow float16 from 256, and vanish below 2.4e-4"),
    **_rows(FULL, POINTWISE, "div sqrt rsqrt cbrt",
            "normalises by tiny or huge values, and the derivative has a wider range still"),
    **_rows(FULL, POINTWISE, "sin cos tan sinpi cospi tanpi rem",
            "a large argument, such as a position times a frequency, loses its phase in 16 bits"),
    **_rows(FULL, POINTWISE,
            "asin acos atan atan2 asinh acosh atanh asinpi acospi atanpi atan2pi erf_inv",
            "inverse functions are steep near the ends of their range"),
    **_rows(FULL, POINTWISE,
            "lgamma digamma polygamma zeta igamma igammac igamma_grad_a random_gamma_grad "
            "regularized_incomplete_beta bessel_i0e bessel_i1e",
            "special functions have poles, or sum long series"),
    **_rows(FULL, POINTWISE, "floor ceil round",
            "bfloat16 cannot hold every integer above 256, nor float16 above 2048"),
    **_rows(FULL, REDUCTION, "reduce_sum reduce_prod",
            "a 16-bit total stops growing or overflows"),
    **_rows(FULL, OTHER, "cumsum cumprod cumlogsumexp reduce_window_sum",
            "a 16-bit running total stops growing or overflows"),
    **_rows(FULL, OTHER, "scatter-add scatter-sub scatter-mul select_and_scatter_add",
            "many updates may land on one element, as in an embedding's gradient"),
    **_rows(FULL, LINEAR, "add_any",
            "autodiff sums the gradients of a shared value with it"),
    **_rows(FULL, OTHER,
            "psum psum_invariant reduce_scatter unreduced_psum unreduced_reduce_scatter",
            "a sum across devices is a reduction like any other"),

    **_rows(ACTIVATION, SUM, "add", "one rounding, relative to the result"),
    **_rows(ACTIVATION, LINEAR, "sub neg", "one rounding, relative to the result"),
    **_rows(ACTIVATION, POINTWISE, "mul fma fmuladd", "one rounding, relative to the result"),
    **_rows(ACTIVATION, POINTWISE, "tanh logistic erf erfc", "the result is bounded and smooth"),
    **_rows(ACTIVATION, POINTWISE, "max min abs sign clamp select_n",
            "picks one of its operands, or a sign"),
    **_rows(ACTIVATION, REDUCTION, "reduce_max reduce_min", "picks one of its operands"),
    **_rows(ACTIVATION, OTHER, "argmax argmin cummax cummin", "picks one of its operands"),
    **_rows(ACTIVATION, MOVE,
            "reshape transpose squeeze rev slice dynamic_slice split concatenate stack unstack "
            "pad stop_gradient",
            "moves values without changing them"),
    **_rows(ACTIVATION, REPEAT, "broadcast_in_dim broadcast_to tile gather",
            "repeats values; the sum that this becomes in the backward pass is float32"),
    **_rows(ACTIVATION, REPEAT, "sharding_constraint reshard pvary",
            "spreads a value over devices; any sum in the backward pass is float32"),
    **_rows(ACTIVATION, OTHER, "name", "labels a value without changing it"),

    **_rows(KEEP, CAST, "convert_element_type", "the program's own casts are honoured"),
    **_rows(KEEP, POINTWISE, "eq ne lt le gt ge is_finite",
            "answers for the values that the program sees"),
    **_rows(KEEP, CALL, "jit scan while cond remat2 closed_call call eval_jaxpr",
            "its types stay, and the program inside follows the policy"),
    **_rows(KEEP, CALL, "custom_jvp_call custom_vjp_call remat_opt call_hi_primitive shard_map",
            "its function and any derivative rules follow the policy"),
    **_rows(KEEP, OTHER,
            "custom_jvp_call_jaxpr custom_lin custom_vmap_call custom_partitioning linear_call "
            "composite call_hi_primitive_linearized call_exported "
            "run_state core_map compute_on program_order xla_metadata_call",
            "its program is tied to rules or a compiled form that we cannot rewrite with it"),
    **_rows(KEEP, OTHER,
            "pallas_call ffi_call cudnn_fusion scaled_dot scaled_matmul scaled_matmul_wrapper "
            "dot_general_ext "
            "dot_product_attention_fwd dot_product_attention_bwd "
            "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper "
            "dot_product_attention_fp8_fwd dot_product_attention_fp8_bwd "
            "dot_product_attention_fp8_fwd_wrapper dot_product_attention_fp8_bwd_wrapper",
            "a kernel chooses its own precision"),
    **_rows(KEEP, OTHER,
            "cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg "
            "householder_product lu ormqr qr schur svd symmetric_product triangular_solve "
            "tridiagonal tridiagonal_solve fft",
            "linear algebra and FFTs need the precision that they were written in"),
    **_rows(KEEP, OTHER,
            "pure_callback io_callback buffer_callback debug_callback debug_print check "
            "inspect_sharding shape_assertion log_extend log_read new_log",
            "the host expects the declared dtypes"),
    **_rows(KEEP, OTHER,
            "bitcast_convert_type reduce_precision nextafter eq_to le_to lt_to "
            "from_edtype to_edtype raw_bits",
            "its meaning depends on the exact format"),
    **_rows(KEEP, OTHER,
            "random_gamma random_poisson rng_uniform iota empty empty2 zeros_like",
            "makes values in the dtype that it was asked for"),
    **_rows(KEEP, OTHER, "complex conj real imag", "complex numbers have no 16-bit form"),
    **_rows(KEEP, OTHER,
            "dynamic_update_slice dynamic_update_slice_async_start "
            "dynamic_update_slice_async_done scatter scatter-max scatter-min",
            "updates a buffer such as a KV cache in place, which a cast would prevent"),
    **_rows(KEEP, OTHER,
            "get swap addupdate accum_grad_in_ref new_ref empty_ref free_ref freeze pin unpin "
            "box_get box_set new_box",
            "a mutable reference has one dtype"),
    **_rows(KEEP, POINTWISE, "reduce_window_max reduce_window_min",
            "picks among values, which is exact in any dtype"),
    **_rows(KEEP, OTHER, "sort top_k approx_top_k select_and_gather_add",
            "picks among values, which is exact in any dtype"),
    **_rows(KEEP, OTHER, "reduce reduce_window select_and_scatter",
            "its combining function is traced for one dtype"),
    **_rows(KEEP, OTHER,
            "all_gather all_gather_done all_gather_invariant all_gather_reduced "
            "all_gather_reduced_start all_gather_start all_to_all all_to_all_done "
            "all_to_all_start ragged_all_to_all pbroadcast pbroadcast_done pbroadcast_dynamic "
            "pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done "
            "ppermute_start precv psend preduced unreduced_pmax unreduced_pmin "
            "reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p",
            "moves values between devices, where widening would double the traffic"),
    **_rows(KEEP, OTHER,
            "psum_start psum_done psum_invariant_start unreduced_psum_start "
            "reduce_scatter_start reduce_scatter_done unreduced_reduce_scatter_start",
            "the two halves of an asynchronous collective must agree on a dtype"),
    **_rows(KEEP, OTHER,
            "copy device_put layout_constraint relayout with_memory_space_constraint "
            "optimization_barrier stage tie dce_sink create_linear unreachable shard_alike "
            "xla_metadata_value",
            "places or pins the very buffer that it is given"),
}  # fmt: skip

MATMULS = frozenset(name for name, entry in SAFETY_LIST.items() if entry.kind == MATMUL)
RANKS = frozenset(("top_k", "approx_top_k", "sort"))
FACTORISES = frozenset((
    "cholesky", "cholesky_update", "custom_linear_solve", "eig", "eigh", "geqp3", "geqrf",
    "hessenberg", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve",
))  # fmt: skip
# What rewrites must know of an op, since two copies of its operand may differ by a rounding.
COMPARES = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
JUMPS = frozenset(("sign", "floor", "ceil", "round", "rem", "atan2", "atan2pi"))
PICKS = frozenset((
    "max", "min", "abs", "clamp", "select_n", "reduce_max", "reduce_min", "reduce_window_max",
    "reduce_window_min",
))  # fmt: skip
# Not cheap, and the result is, or points at, some of the operand's very values.
SELECTS = RANKS | {
    "argmax", "argmin", "cummax", "cummin", "reduce", "reduce_window", "pmax", "pmin", "nextafter",
    "scatter-max", "scatter-min", "select_and_gather_add", "select_and_scatter", "eq_to", "le_to",
    "lt_to", "select_and_scatter_add", "bitcast_convert_type", "pure_callback", "io_callback",
}  # fmt: skip
POSITIVE = frozenset(("exp", "exp2", "logistic", "cosh"))
# The result or its derivative is NaN or infinite for some finite operands.
POLES = frozenset((
    "div", "sqrt", "rsqrt", "cbrt", "pow", "log", "log2", "log1p", "log2p1", "tan", "tanpi", "asin",
    "acos", "acosh", "atanh", "asinpi", "acospi", "erf_inv", "lgamma", "digamma", "polygamma",
    "zeta", "igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta",
))  # fmt: skip


def lookup(name: str, overrides: tuple[tuple[str, str], ...] = ()) -> Entry:
    """Returns the entry for a primitive, after a policy's `ops`."""
    entry = SAFETY_LIST.get(name, UNLISTED)
    for op, rule in overrides:
        if op == name:
            return Entry(rule, OTHER if entry.kind == CALL else entry.kind, "set by ops=")
    return entry


def override(op: Any, rule: Any) -> tuple[str, str]:
    """Checks one item of a policy's `ops`, and returns it as two names."""
    name = op.name if isinstance(op, Primitive) else op
    if not isinstance(name, str):
        raise TypeError(f"ops has the key {op!r}. Use a primitive or its name, such as 'tanh'.")
    if not isinstance(op, Primitive):
        name = _primitive_name(name)
    if not isinstance(rule, str) or squash(rule) not in RULES:
        raise ValueError(
            f"ops gives {name!r} the rule {rule!r}, which does not exist."
            f"{suggest(str(rule), RULES)} Use one of {', '.join(RULES)}."
        )
    if lookup(name).kind in (CALL, CAST) and squash(rule) != KEEP:
        raise ValueError(
            f"ops gives {name!r} the rule {rule!r}, but that primitive does no arithmetic of its "
            "own. Use a module rule or a nested autocast block instead."
        )
    return name, squash(rule)


def _primitive_name(text: str) -> str:
    for name in (text, squash(text), squash(text).replace("_", "-")):
        if name in SAFETY_LIST:
            return name
    if text in _jax.primitive_names():
        return text
    raise ValueError(
        f"ops names {text!r}, which is not a JAX primitive.{suggest(squash(text), SAFETY_LIST)} "
        "jax.make_jaxpr shows the primitives that a function uses."
    )


# Sets of primitives that the reports ask about.
SUMS = frozenset(
    ("reduce_sum", "reduce_prod", "reduce_window_sum", "scatter-add", "psum", "psum_invariant")
)
RUNNING_TOTALS = frozenset(("cumsum", "cumprod", "cumlogsumexp"))
# These are left as written, but mean the same in any dtype.
ANY_DTYPE = frozenset((
    "convert_element_type", "copy", "device_put", "dynamic_update_slice", "empty", "empty2", "iota",
    "is_finite", "optimization_barrier", "sort", "top_k", "reduce_window_max", "reduce_window_min",
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute",
))  # fmt: skip
