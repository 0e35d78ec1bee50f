"""The one table of primitives: how each runs under autocast, why, and what passes may assume."""

import dataclasses
from typing import Any

from autoprec import _jax
from autoprec._jax import Primitive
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

# Traits, one bit each. First, how an op maps axes where its kind does not say; see `links`.
ELEMENTWISE = 1 << 0
ALONG = 1 << 1  # Works along one axis, and keeps the others apart.
RESIZES = 1 << 2  # Cuts or repeats the axes whose size it changes.
RESHAPES = 1 << 3  # Keeps every element of its one operand, in another shape.
TAKES = 1 << 4  # Its results hold elements of its first operand, and nothing else.
JOINS = 1 << 5
LABEL = 1 << 6  # Hands its operand on, and at most says something of it.
PLACES = 1 << 7  # A label that only asks for a buffer, so a rewrite may leave it out.
GATHERS = 1 << 8  # Joins the shards of several devices.
ACROSS = 1 << 9  # Reduces over devices, for each element.
# Where a rounding of its operand shows.
COMPARES = 1 << 10
JUMPS = 1 << 11
PICKS = 1 << 12
EXTREME = 1 << 13
SELECTS = 1 << 14  # Not cheap, and the result is, or points at, the operand's very values.
RANKS = 1 << 15
ARGMAX = 1 << 16
PERIODIC = 1 << 17
FACTORISES = 1 << 18
POLE = 1 << 19  # The result or its derivative is NaN or infinite for some finite operands.
POLE_AT_ZERO = 1 << 20
# What it computes.
EXP = 1 << 21
LOG = 1 << 22
POWER = 1 << 23
POSITIVE = 1 << 24
TAME = 1 << 25  # Makes no large negative number out of an ordinary one.
SUMS = 1 << 26
RUNNING_TOTAL = 1 << 27
FOURIER = 1 << 28
UPDATES = 1 << 29  # Writes some operands into another.
ANY_DTYPE = 1 << 30  # Is left as written, but means the same in any dtype.
MULTIPLIES = 1 << 31

_PASSES_ON = LABEL | RESHAPES | TAKES
_PLACED = _PASSES_ON | PLACES


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of the safety list."""

    rule: str
    kind: str
    why: str
    traits: int = 0


def _rows(rule: str, kind: str, names: str | dict[str, int], why: str) -> dict[str, Entry]:
    """Returns the rows of some primitives, given with their traits if they have any."""
    groups = {names: 0} if isinstance(names, str) else names
    return {name: Entry(rule, kind, why, groups[key]) for key in groups for name in key.split()}


UNLISTED = Entry(KEEP, OTHER, "not on the safety list")

SAFETY_LIST: dict[str, Entry] = {
    **_rows(COMPUTE, MATMUL, {"dot_general ragged_dot_general conv_general_dilated": MULTIPLIES},
            "matrix units are fastest on narrow operands, and they accumulate in float32"),

    **_rows(FULL, POINTWISE,
            {"exp exp2": EXP | POSITIVE, "expm1 exp2m1 sinh": 0, "cosh": POSITIVE},
            "float16 overflows once the input passes about 11.09, and input error is amplified"),
    **_rows(FULL, POINTWISE, {"log log2 log1p": LOG | POLE_AT_ZERO, "log2p1": LOG | POLE},
            "losses take it of values that underflow 16 bits or lie very near 1"),
    **_rows(FULL, POINTWISE,
            {"pow": POWER | POLE_AT_ZERO, "integer_pow square": POWER,
             "one_minus_square polynomial": 0},
            "squares overflow float16 from 256, and vanish below 2.4e-4"),
    **_rows(FULL, POINTWISE, {"div sqrt rsqrt cbrt": POLE_AT_ZERO},
            "normalises by tiny or huge values, and the derivative has a wider range still"),
    **_rows(FULL, POINTWISE, {"sin cos sinpi cospi": PERIODIC, "tan tanpi": POLE, "rem": JUMPS},
            "a large argument, such as a position times a frequency, loses its phase in 16 bits"),
    **_rows(FULL, POINTWISE,
            {"asin acos acosh atanh asinpi acospi erf_inv": POLE, "atan": TAME, "asinh atanpi": 0,
             "atan2 atan2pi": JUMPS},
            "inverse functions are steep near the ends of their range"),
    **_rows(FULL, POINTWISE,
            {"lgamma digamma polygamma zeta igamma igammac igamma_grad_a "
             "regularized_incomplete_beta": POLE, "random_gamma_grad bessel_i0e bessel_i1e": 0},
            "special functions have poles, or sum long series"),
    **_rows(FULL, POINTWISE, {"floor ceil round": JUMPS},
            "bfloat16 cannot hold every integer above 256, nor float16 above 2048"),
    **_rows(FULL, REDUCTION, {"reduce_sum reduce_prod": SUMS},
            "a 16-bit total stops growing or overflows"),
    **_rows(FULL, OTHER,
            {"cumsum cumprod cumlogsumexp": RUNNING_TOTAL | ALONG, "reduce_window_sum": SUMS},
            "a 16-bit running total stops growing or overflows"),
    **_rows(FULL, OTHER,
            {"scatter-add": UPDATES | SUMS, "scatter-sub scatter-mul": UPDATES,
             "select_and_scatter_add": SELECTS},
            "many updates may land on one element, as in an embedding's gradient"),
    **_rows(FULL, LINEAR, "add_any",
            "autodiff sums the gradients of a shared value with it"),
    **_rows(FULL, OTHER,
            {"psum psum_invariant": ACROSS | SUMS,
             "reduce_scatter unreduced_psum unreduced_reduce_scatter": 0},
            "a sum across devices is a reduction like any other"),

    **_rows(ACTIVATION, SUM, "add", "one rounding, relative to the result"),
    **_rows(ACTIVATION, LINEAR, {"sub": 0, "neg": TAME}, "one rounding, relative to the result"),
    **_rows(ACTIVATION, POINTWISE, "mul fma fmuladd", "one rounding, relative to the result"),
    **_rows(ACTIVATION, POINTWISE,
            {"tanh erf": TAME, "logistic": TAME | POSITIVE, "erfc": 0},
            "the result is bounded and smooth"),
    **_rows(ACTIVATION, POINTWISE,
            {"max min abs clamp": PICKS | TAME, "sign": JUMPS, "select_n": 0},
            "picks one of its operands, or a sign"),
    **_rows(ACTIVATION, REDUCTION, {"reduce_max reduce_min": PICKS | EXTREME},
            "picks one of its operands"),
    **_rows(ACTIVATION, OTHER,
            {"argmax argmin": SELECTS | ARGMAX, "cummax cummin": SELECTS | ALONG},
            "picks one of its operands"),
    **_rows(ACTIVATION, MOVE,
            {"reshape transpose squeeze": RESHAPES | TAKES, "rev unstack": TAKES,
             "slice dynamic_slice": TAKES | RESIZES, "split": TAKES | ALONG,
             "concatenate": JOINS | ALONG, "stack": JOINS, "pad": 0,
             "stop_gradient": TAKES | ELEMENTWISE, "copy": _PLACED},
            "moves values without changing them"),
    **_rows(ACTIVATION, REPEAT,
            {"broadcast_in_dim": RESHAPES | TAKES, "broadcast_to": 0, "tile": RESIZES,
             "gather": TAKES},
            "repeats values; the sum that this becomes in the backward pass is float32"),
    **_rows(ACTIVATION, REPEAT, {"sharding_constraint reshard pvary": _PASSES_ON},
            "spreads a value over devices; any sum in the backward pass is float32"),
    **_rows(ACTIVATION, OTHER, {"name": _PASSES_ON}, "labels a value without changing it"),

    **_rows(KEEP, CAST, {"convert_element_type": ANY_DTYPE},
            "the program's own casts are honoured"),
    **_rows(KEEP, POINTWISE, {"eq ne lt le gt ge": COMPARES, "is_finite": ANY_DTYPE},
            "answers for the values that the program sees"),
    **_rows(KEEP, POINTWISE,
            "and or not xor shift_left shift_right_logical shift_right_arithmetic clz "
            "population_count",
            "has no floating-point operand"),
    **_rows(KEEP, REDUCTION, "reduce_and reduce_or", "has no floating-point operand"),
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
            {"cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg lu qr "
             "schur svd triangular_solve tridiagonal_solve linear_solve": FACTORISES,
             "householder_product ormqr symmetric_product tridiagonal": 0, "fft": FOURIER},
            "linear algebra and FFTs need the precision that they were written in"),
    **_rows(KEEP, OTHER,
            {"pure_callback io_callback": SELECTS,
             "buffer_callback debug_callback debug_print check inspect_sharding shape_assertion "
             "log_extend log_read new_log": 0},
            "the host expects the declared dtypes"),
    **_rows(KEEP, OTHER,
            {"bitcast_convert_type nextafter eq_to le_to lt_to": SELECTS,
             "reduce_precision": ELEMENTWISE, "from_edtype to_edtype raw_bits": 0},
            "its meaning depends on the exact format"),
    **_rows(KEEP, OTHER,
            {"random_gamma random_poisson rng_uniform zeros_like": 0,
             "iota empty empty2": ANY_DTYPE},
            "makes values in the dtype that it was asked for"),
    **_rows(KEEP, OTHER, "complex conj real imag", "complex numbers have no 16-bit form"),
    **_rows(KEEP, OTHER,
            {"dynamic_update_slice": UPDATES | ANY_DTYPE, "scatter": UPDATES,
             "scatter-max scatter-min": UPDATES | SELECTS,
             "dynamic_update_slice_async_start dynamic_update_slice_async_done": 0},
            "updates a buffer such as a KV cache in place, which a cast would prevent"),
    **_rows(KEEP, OTHER,
            "get swap addupdate accum_grad_in_ref new_ref empty_ref free_ref freeze pin unpin "
            "box_get box_set new_box",
            "a mutable reference has one dtype"),
    **_rows(KEEP, POINTWISE, {"reduce_window_max reduce_window_min": PICKS | ANY_DTYPE},
            "picks among values, which is exact in any dtype"),
    **_rows(KEEP, OTHER,
            {"sort top_k": RANKS | SELECTS | ALONG | ANY_DTYPE, "approx_top_k": RANKS | SELECTS,
             "select_and_gather_add": SELECTS},
            "picks among values, which is exact in any dtype"),
    **_rows(KEEP, OTHER, {"reduce reduce_window select_and_scatter": SELECTS},
            "its combining function is traced for one dtype"),
    **_rows(KEEP, OTHER,
            {"all_gather all_gather_invariant": GATHERS | TAKES | ANY_DTYPE,
             "all_gather_reduced": GATHERS | TAKES, "all_to_all ppermute": ANY_DTYPE,
             "pmax pmin": ACROSS | SELECTS | ANY_DTYPE,
             "all_gather_done all_gather_reduced_start all_gather_start all_to_all_done "
             "all_to_all_start ragged_all_to_all pbroadcast pbroadcast_done pbroadcast_dynamic "
             "pbroadcast_start pmax_scatter pmin_scatter ppermute_done ppermute_start precv psend "
             "preduced unreduced_pmax unreduced_pmin reduced_vary_cast reduced_vary_cast_p "
             "vary_unreduced_cast vary_unreduced_cast_p": 0},
            "moves values between devices, where widening would double the traffic"),
    **_rows(KEEP, OTHER,
            "psum_start psum_done psum_invariant_start unreduced_psum_start "
            "reduce_scatter_start reduce_scatter_done unreduced_reduce_scatter_start",
            "the two halves of an asynchronous collective must agree on a dtype"),
    **_rows(KEEP, OTHER,
            {"device_put optimization_barrier": LABEL | PLACES | ANY_DTYPE,
             "layout_constraint relayout with_memory_space_constraint stage "
             "xla_metadata_value": LABEL | PLACES,
             "tie dce_sink create_linear unreachable shard_alike": 0},
            "places or pins the very buffer that it is given"),
}  # fmt: skip


def has(eqn: Any, traits: int) -> bool:
    """Returns whether an op's own primitive has any of these traits."""
    return bool(SAFETY_LIST.get(eqn.primitive.name, UNLISTED).traits & traits)


def kind_of(eqn: Any) -> str:
    """Returns the kind of an op's own primitive."""
    return SAFETY_LIST.get(eqn.primitive.name, UNLISTED).kind


def lookup(name: str, overrides: tuple[tuple[str, str], ...] = ()) -> Entry:
    """Returns the entry for a primitive, after a policy's `ops`."""
    entry = SAFETY_LIST.get(name, UNLISTED)
    for op, rule in overrides:
        if op == name:
            kind = OTHER if entry.kind == CALL else entry.kind
            return Entry(rule, kind, "set by ops=", entry.traits)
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
