"""The Haiku modules that need float32, and how they get it without anyone's types changing.

These modules derive constants, parameters and state from their input's dtype before any
primitive is bound: in bfloat16 a decay of 0.999 is 1. So their inputs are cast up. Parameters
and outputs keep the dtypes that the original input would have given them. Statistics do not.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax.numpy as jnp
import numpy as np

from autoprec._blocks.entering import here
from autoprec._cast.trees import cast_tree, is_float, is_narrow, widen
from autoprec._frameworks.haiku import internals
from autoprec._frameworks.haiku.transform import is_statistics
from autoprec._policy.dtypes import BF16, FP16
from autoprec._policy.policy import uses_fp16

# hk.InstanceNorm is a LayerNorm. hk.EMAParamsTree and hk.SNParamsTree call modules listed here.
MODULES = (
    hk.BatchNorm,
    hk.LayerNorm,
    hk.GroupNorm,
    hk.RMSNorm,
    hk.ExponentialMovingAverage,
    hk.SpectralNorm,
)
_INPUT_NAMES = ("inputs", "x", "value")


@dataclasses.dataclass
class Widened:
    """A running method whose inputs were cast up.

    Attributes:
        module: Its module.
        input_dtype: The dtype of its main input, if that was 16-bit.
        operand_dtypes: The dtypes that would have been promoted into its result.
        finite: For a running average under fp16, whether its input is.
    """

    module: hk.Module
    input_dtype: np.dtype | None
    operand_dtypes: set[np.dtype]
    finite: Any = None


class _State(threading.local):
    innermost: Widened | None = None
    upgraded_frame: int | None = None


_state = _State()


def widened(module: hk.Module | None) -> Widened | None:
    """Returns the running call of `module`, if its inputs were cast up."""
    call = _state.innermost
    return call if call is not None and call.module is module else None


def run(module: hk.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns what `method` computes in float32, in the dtype that it would have returned."""
    inputs = [*args[:1], *(kwargs[name] for name in _INPUT_NAMES if name in kwargs)]
    input_dtype = next((x.dtype for x in inputs if is_narrow(x)), None)
    operands = filter(is_float, (*args, *kwargs.values()))
    dtypes = {x.dtype for x in operands if not getattr(x, "weak_type", False)}
    # A property such as `average` has no input, so it answers as the last call did.
    if dtypes:
        vars(module)["_autoprec_dtypes"] = frozenset(dtypes)
    call = Widened(module, input_dtype, set(vars(module).get("_autoprec_dtypes", ())))
    if inputs and not dtypes:
        call.operand_dtypes.clear()
    policy = here().region.block
    averages = isinstance(module, hk.ExponentialMovingAverage) and inputs and is_float(inputs[0])
    if averages and policy and uses_fp16(policy):
        call.finite = jnp.isfinite(inputs[0]).all()
    outer, _state.innermost = _state.innermost, call
    try:
        out = method(*widen(args), **widen(kwargs))
    finally:
        _state.innermost = outer
    if call.operand_dtypes in ({BF16}, {FP16}):
        return cast_tree(out, call.operand_dtypes.pop())
    return out


def widen_live_statistics() -> None:
    """Widens the statistics that `apply` was given, before any becomes a loop's carry."""
    if internals.at_top_level() and _state.upgraded_frame != internals.frame_id():
        _state.upgraded_frame = internals.frame_id()
        for bundle in filter(is_statistics, internals.state().values()):
            bundle.update({name: widen(pair) for name, pair in bundle.items()})


def set_state(next_setter: Callable[[Any], Any], value: Any, context: hk.SetterContext) -> Any:
    """Leaves a running average as it was if its input has overflowed."""
    call = widened(context.module)
    stored = call and internals.state()[context.module_name].get(context.name)
    if stored and not internals.at_top_level() and is_narrow(stored.current):
        raise TypeError(
            f"The running statistic {context.full_name!r} entered a Haiku loop or branch as "
            f"{stored.current.dtype}, in which it would stop moving. Cast the state to float32 "
            "once, or wrap the model with autoprec.transform_with_state."
        )
    if call and stored and call.finite is not None:
        value = jnp.where(call.finite, value, widen(stored.current))
    return next_setter(value)
