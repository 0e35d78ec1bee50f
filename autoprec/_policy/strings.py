"""Policies in jmp's spelling, such as `"params=f32,compute=bf16"`, with our own fields too."""

from typing import Any

import jmp

from autoprec._policy.dtypes import squash, suggest

_JMP_KEYS = {
    **dict.fromkeys(("p", "param", "params", "param_dtype"), "param_dtype"),
    **dict.fromkeys(("c", "compute", "compute_dtype"), "compute"),
    **dict.fromkeys(("o", "output", "output_dtype"), "output_dtype"),
}
SWITCHES = ("recompute", "chunk_logits", "by_use")
_OURS = ("activation_dtype", "reduce_dtype", "attention", *SWITCHES)
_KEYS = _JMP_KEYS | {name: name for name in _OURS}
_BOOLS = {"true": True, "1": True, "false": False, "0": False}


def has_fields(value: Any) -> bool:
    """Returns whether `value` is such a string."""
    return isinstance(value, str) and "=" in value


def fields_of(text: str) -> dict[str, Any]:
    """Returns the fields of a `Policy` that `text` sets."""
    fields: dict[str, Any] = {}
    for part in filter(None, squash(text).split(",")):
        key, value = part.split("=", 1) if "=" in part else ("compute", part)
        if key in ("modules", "ops"):
            raise ValueError(
                f"The policy {text!r} cannot hold {key}. Write it as a call, such as "
                "Policy('bf16', modules={'head': 'f32'}, ops={'tanh': 'full'})."
            )
        if key not in _KEYS or (fields and "=" not in part):
            raise ValueError(
                f"Cannot read {part!r} in the policy {text!r}."
                f"{suggest(part.partition('=')[0], _KEYS)} Write it like "
                f"'params=f32,compute=bf16,output=f32', with any of {', '.join(_OURS)}."
            )
        if _KEYS[key] in fields:
            raise ValueError(f"The policy {text!r} sets {key!r} twice. Remove one.")
        if key in SWITCHES and value not in _BOOLS:
            raise ValueError(f"Cannot read {part!r} in the policy {text!r}. Use true or false.")
        fields[_KEYS[key]] = _value(key, value)
    if "compute" not in fields and fields.keys() & _OURS:
        raise ValueError(f"The policy {text!r} names no format. Add one, such as compute=bf16.")
    return {"compute": fields.get("param_dtype", "f32"), **fields}  # As in jmp.


def _value(key: str, text: str) -> Any:
    if key in SWITCHES:
        return _BOOLS[text]
    return jmp.half_dtype() if text == "half" else text  # bf16 on a TPU.
