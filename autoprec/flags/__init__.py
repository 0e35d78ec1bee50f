"""absl flags for policies and loss scales. Importing this module defines none."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from absl import flags as absl_flags

from autoprec._policy import formats
from autoprec._policy.policy import Policy, PolicyLike, read_policy
from autoprec._training.loss_scale import (
    DynamicLossScale,
    LossScale,
    LossScaleLike,
    StaticLossScale,
    get_loss_scale,
    is_auto,
)
from autoprec.flags import _literals

__all__ = ["DEFINE_loss_scale", "DEFINE_policy"]

# So that --help lists a flag under the module that defined it, and not under this one.
absl_flags.disclaim_key_flags()


def DEFINE_policy(
    name: str,
    default: "PolicyLike | None",
    help: str,
    *,
    flag_values: absl_flags.FlagValues = absl_flags.FLAGS,
    **kwargs: Any,
) -> absl_flags.FlagHolder[Policy]:
    """Defines a flag whose value is a `Policy`, and which survives a flagfile.

    Pass the flag itself wherever a policy is taken, also at module level: it is read when needed.
    It reads any string that `get_policy` does, a policy's `repr`, or a call written as in Python,
    such as `Policy('bf16', modules={hk.Conv2D: 'fp16', 'head': 'f32'})`. Naming a class or an
    attention kernel imports its module. Writing out one that cannot be imported is an error.

    Args:
        name: The flag's name.
        default: Anything that `get_policy` takes, or None.
        help: The help text. The spellings are added to it.
        flag_values: Where to register the flag.
        **kwargs: Passed to `absl.flags.DEFINE`, such as `required` or `short_name`.

    >>> import autoprec
    >>> from absl import flags
    >>> values = flags.FlagValues()
    >>> PRECISION = autoprec.flags.DEFINE_policy("precision", "bf16", "Format.", flag_values=values)
    >>> _ = values(["train", "--precision=Policy('half', modules={'head': 'f32'})"])
    >>> PRECISION.value
    Policy('fp16', modules={'head': 'f32'})
    """
    codec = _Codec("policy", _read_policy, _write_policy)
    help = (
        f"{help} One of {', '.join(formats.names())} or off; fields, as in "
        "compute=bf16,activation_dtype=bf16; or a call, as in "
        "Policy('bf16', modules={'head': 'f32'})."
    )
    return absl_flags.DEFINE(codec, name, default, help, flag_values, codec, **kwargs)


def DEFINE_loss_scale(
    name: str,
    default: "LossScaleLike | None",
    help: str,
    *,
    flag_values: absl_flags.FlagValues = absl_flags.FLAGS,
    **kwargs: Any,
) -> absl_flags.FlagHolder[LossScale | str | None]:
    """Defines a flag whose value is the `loss_scale` of `autoprec.optimizer`.

    It reads `auto` (the policy decides), `dynamic`, `off` or `none`, a fixed scale such as
    `1024` or `2**10`, or a call such as `DynamicLossScale(2**12, growth_interval=500)`.

    Args:
        name: The flag's name.
        default: One of those strings, or anything that `optimizer` takes as `loss_scale`.
        help: The help text.
        flag_values: Where to register the flag.
        **kwargs: Passed to `absl.flags.DEFINE`, such as `required` or `short_name`.

    >>> import autoprec
    >>> from absl import flags
    >>> values = flags.FlagValues()
    >>> SCALE = autoprec.flags.DEFINE_loss_scale("loss_scale", None, "Scale.", flag_values=values)
    >>> _ = values(["train", "--loss_scale=2**10"])
    >>> SCALE.value
    StaticLossScale(scale=1024.0)
    """
    codec = _Codec("loss scale", _read_loss_scale, _write_loss_scale)
    help = (
        f"{help} One of auto, dynamic or off; a number, as in 2**10; or a call, as in "
        "DynamicLossScale(2**12, growth_interval=500)."
    )
    return absl_flags.DEFINE(codec, name, default, help, flag_values, codec, **kwargs)


class _Codec(absl_flags.ArgumentParser, absl_flags.ArgumentSerializer):
    """Reads a value, and writes it as text that is sure to read back the same."""

    def __init__(self, kind: str, read: Callable[[Any], Any], write: Callable[[Any], str]) -> None:
        self._kind, self._read, self._write = kind, read, write

    def flag_type(self) -> str:
        return self._kind

    def parse(self, argument: Any) -> Any:
        return self._read(_unquoted(argument) if isinstance(argument, str) else argument)

    def serialize(self, value: Any) -> str:
        value = self._read(value)  # Code may have assigned any spelling to the flag.
        text = self._write(value)
        if self._read(text) != value:
            raise ValueError(
                f"{value!r} cannot be written in a flag, since {text!r} reads back as another "
                f"{self._kind}. Set it in code."
            )
        return text


def _unquoted(text: str) -> str:
    """Removes a shell's quotes, which are still there if the value comes from a flagfile."""
    if not text.lstrip().startswith(("'", '"')) and not re.match(r"[\w.]+\\[(*]", text):
        return text
    try:
        (word,) = shlex.split(text)
    except ValueError:
        raise ValueError(
            f"The quotes in {text} do not enclose one value. A flagfile needs none around a "
            "value, so remove them."
        ) from None
    return word


def _read_policy(value: Any) -> Policy:
    return read_policy(_literals.read(value) if isinstance(value, str) and "(" in value else value)


def _write_policy(policy: Policy) -> str:
    if isinstance(policy.compute, str) and policy == Policy(policy.compute):
        return policy.compute
    return _literals.write(policy)


def _read_loss_scale(value: Any) -> LossScale | str:
    if is_auto(value):
        return "auto"  # absl leaves None out of a flagfile, which would bring back the default.
    # Python's None means "auto", so a script that prints it must not turn the scale off.
    if isinstance(value, str) and value.strip() != "None" and value.strip().lower() == "none":
        value = "off"
    if isinstance(value, str) and re.search(r"[\d(]", value):
        value = _literals.read(value)
    return get_loss_scale(value)


def _write_loss_scale(scale: LossScale | str) -> str:
    if isinstance(scale, str):
        return scale
    if isinstance(scale, StaticLossScale):
        return "off" if scale.scale == 1 else repr(scale.scale)
    return "dynamic" if scale == DynamicLossScale() else _literals.write(scale)
