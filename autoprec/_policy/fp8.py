"""Descriptions of FP8 recipes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoprec._policy.dtypes import ALIASES, BF16, squash, suggest

FP8_DTYPES = {"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)}
ROLES = ("inputs", "weights", "gradients")
MATMULS = ("output", "input_gradient", "weight_gradient")


@dataclasses.dataclass(frozen=True, repr=False)
class Scaled:
    """How an `FP8` recipe rounds one kind of tensor: scaled to fill a format, then cast to it.

    Attributes:
        dtype: `"e4m3"` (more digits) or `"e5m2"` (more range), or the JAX dtype.
        per: What shares one scale. `"tensor"`; `"row"`, each line along the axes that the
            matmul sums over; or a block `(rows, length)`, whose length runs along those axes.
        power_of_two: Whether scales are rounded down to a power of two.
        history: 0 takes the scale from the tensor itself. A positive number takes it from the
            largest magnitude in that many earlier steps, and needs `autoprec.delayed_scaling`.
        margin: Spare room, in powers of two, for values that outgrow the history.

    >>> from autoprec import Scaled
    >>> Scaled("E4M3", history=16, margin=1)
    Scaled('e4m3', history=16, margin=1)
    """

    dtype: str
    _: dataclasses.KW_ONLY
    per: str | tuple[int, int] = "tensor"
    power_of_two: bool = False
    history: int = 0
    margin: int = 0

    def __post_init__(self) -> None:
        vars(self).update(dtype=_fp8_name(self.dtype, "dtype"), per=_granularity(self.per))
        _check_bool(self.power_of_two, "power_of_two")
        _check_count(self.history, "history", "a number of steps, or 0 for dynamic scaling")
        _check_count(self.margin, "margin", "a number of powers of two, such as 0 or 1")
        if self.margin > 8:
            raise ValueError(
                f"margin={self.margin} would divide the format's range by 2**{self.margin}, "
                "flushing most values to zero. Pass 8 or less."
            )
        if self.history and self.per != "tensor":
            raise ValueError(
                f"history={self.history} keeps one maximum a tensor, so it cannot scale "
                f"per={self.per!r}. Use per='tensor' or history=0."
            )

    def __repr__(self) -> str:
        return f"Scaled({', '.join([repr(self.dtype), *_changed_fields(self)])})"


def _fp8_name(value: Any, what: str, others: str = "") -> str:
    text = np.dtype(value).name if isinstance(value, (np.dtype, type)) else value
    for name, dtype in FP8_DTYPES.items():
        if isinstance(text, str) and squash(text) in (name, dtype.name):
            return name
    hint = suggest(squash(text), FP8_DTYPES) if isinstance(text, str) else ""
    raise ValueError(f"{what}={text!r} is not an FP8 format.{hint} Use 'e4m3' or 'e5m2'{others}.")


def _role(value: Any, what: str) -> Scaled | str:
    if isinstance(value, Scaled):
        return value
    text = np.dtype(value).name if isinstance(value, (np.dtype, type)) else value
    if isinstance(text, str) and ALIASES.get(squash(text)) == BF16:
        return "bf16"
    return Scaled(_fp8_name(value, what, ", a Scaled, or 'bf16' to leave them unquantised"))


def _granularity(per: Any) -> str | tuple[int, int]:
    if isinstance(per, str) and squash(per) in ("tensor", "row"):
        return squash(per)
    is_pair = isinstance(per, (tuple, list)) and len(per) == 2
    if is_pair and all(type(size) is int and size > 0 for size in per):
        return per[0], per[1]
    raise ValueError(
        f"per={per!r} does not say what shares a scale. Use 'tensor', 'row', or a block of two "
        "positive sizes such as (1, 32)."
    )


def _check_bool(value: Any, what: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{what}={value!r} is not a bool. Pass True or False.")


def _check_count(value: Any, what: str, fix: str) -> None:
    if type(value) is not int or value < 0:
        raise ValueError(f"{what}={value!r} is not an integer of 0 or more. Pass {fix}.")


def _changed_fields(value: Any) -> list[str]:
    return [
        f"{field.name}={getattr(value, field.name)!r}"
        for field in dataclasses.fields(value)
        if field.default is not dataclasses.MISSING and getattr(value, field.name) != field.default
    ]


_E4M3, _E5M2 = Scaled("e4m3"), Scaled("e5m2")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FP8:
    """An FP8 recipe, to pass wherever a policy or a format is expected. `FP8()` is `"fp8"`.

    Attributes:
        inputs: How a layer's input is rounded: a `Scaled`, `"e4m3"` or `"e5m2"` for one dynamic
            scale a tensor, or `"bf16"` to leave it unquantised.
        weights: The same for its weight.
        gradients: The same for the gradient of its output.
        matmuls: Which of a layer's three matmuls are quantised. The rest run in bf16.
        min_size: A product stays in bf16 unless its M, K and N all reach this size.
        batched: Whether to quantise batched dots, such as attention's, and ragged dots.
        convolutions: Whether to quantise convolutions.
        weight_side: Which operand is the weight: `"left"`, `"right"` or `"auto"`. That is the
            right one, unless it alone comes from a matmul, is a vector, or is in `eqx.nn.Linear`.
            It matters only if inputs and weights are rounded differently, or are delayed.

    >>> import autoprec
    >>> autoprec.get_policy(autoprec.FP8(gradients="bf16", min_size=512))
    Policy(FP8(gradients='bf16', min_size=512))
    """

    inputs: Scaled | str = _E4M3
    weights: Scaled | str = _E4M3
    gradients: Scaled | str = _E5M2
    matmuls: tuple[str, ...] = MATMULS
    min_size: int = 128
    batched: bool = False
    convolutions: bool = False
    weight_side: str = "auto"

    def __post_init__(self) -> None:
        vars(self).update({role: _role(getattr(self, role), role) for role in ROLES})
        if not isinstance(self.matmuls, (tuple, list, set)) or not all(
            name in MATMULS for name in self.matmuls
        ):
            raise ValueError(
                f"matmuls={self.matmuls!r} does not list a layer's matmuls. "
                f"Pass a tuple with some of {MATMULS}."
            )
        vars(self).update(matmuls=tuple(name for name in MATMULS if name in self.matmuls))
        if not self.matmuls or all(getattr(self, role) == "bf16" for role in ROLES):
            raise ValueError(f"{self!r} quantises nothing. Use the policy 'bf16' instead.")
        _check_count(self.min_size, "min_size", "a size such as 128, or 0 for every matmul")
        _check_bool(self.batched, "batched")
        _check_bool(self.convolutions, "convolutions")
        if self.weight_side not in ("auto", "left", "right"):
            raise ValueError(
                f"weight_side={self.weight_side!r} is not a side. Use 'auto', 'left' or 'right'."
            )

    def __repr__(self) -> str:
        return f"FP8({', '.join(_changed_fields(self))})"


def histories(recipe: Any) -> dict[str, int]:
    """Returns the history length of each role that `recipe` scales with a delay."""
    casts = {role: getattr(recipe, role) for role in ROLES}
    return {role: c.history for role, c in casts.items() if isinstance(c, Scaled) and c.history}


_ROWS = Scaled("e4m3", per="row", power_of_two=True)
_STRIPS = Scaled("e4m3", per=(1, 128))
_MX = Scaled("e4m3", per=(1, 32), power_of_two=True)

RECIPES: dict[str, FP8] = {
    "fp8": FP8(),
    "fp8_rowwise": FP8(inputs=_ROWS, weights=_ROWS, gradients=_ROWS),
    "fp8_blockwise": FP8(inputs=_STRIPS, weights=Scaled("e4m3", per=(128, 128)), gradients=_STRIPS),
    "mxfp8": FP8(inputs=_MX, weights=_MX, gradients=_MX),
}
