"""The `Policy` value, and the ways to spell one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jmp
import numpy as np
from absl import flags

from autoprec._policy import class_names, formats, late, safety, strings
from autoprec._policy.dtypes import ALIASES, BF16, F32, FP16, NAMES, parse_dtype, squash, suggest
from autoprec._policy.fp8 import FP8, RECIPES

Compute: TypeAlias = str | FP8
Pattern: TypeAlias = str | type
PolicyLike: TypeAlias = "Policy | jmp.Policy | FP8 | str | np.dtype | type | flags.FlagHolder[Any]"

OFF = "off"  # In place of a format: the code runs as written, whatever the other fields say.

_ATTENTIONS = ("auto", "cudnn", "blockwise", "written")
_OTHER_NAMES = {"bf16_mixed": "bf16", "16_mixed": "fp16", "32_true": "f32", "none": OFF}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Policy:
    """How a program runs under autocast. Frozen, hashable and comparable.

    `get_policy` builds one from any spelling; the constructor takes a compute format only.

    Attributes:
        compute: The format of matmuls: a name such as `"bf16"`, or an `FP8` recipe.
            Under `"off"` code runs as written, and the other fields have no effect.
        modules: Pairs of a module class or path glob, and what applies inside that module.
            A format changes the matmuls only. A whole `Policy` brings its own options.
        ops: Pairs of a primitive's name and a rule that replaces the safety list's:
            `"compute"`, `"full"`, `"activation"` or `"keep"`.
        activation_dtype: The dtype of safe pointwise ops between matmuls, and of the
            residual stream.
        param_dtype: If set, how Haiku stores new parameters.
        output_dtype: If set, the dtype of what a wrapped function or matched module returns.
        recompute: Whether the backward pass recomputes float32 pointwise values instead of
            saving them. False also turns off `"auto"` attention and `chunk_logits`.
        attention: How attention runs: `"auto"`, `"cudnn"`, `"blockwise"`, `"written"`, or a
            kernel with the signature of `jax.nn.dot_product_attention`.
        chunk_logits: Whether a large head and its loss run a few rows at a time.
        by_use: Whether the safety list also reads what a matmul is used for.
        reduce_dtype: The dtype in which weights' gradients are summed across devices.

    >>> from autoprec import Policy
    >>> Policy("bfloat16", modules={"head": "float32"})
    Policy('bf16', modules={'head': 'f32'})
    """

    compute: Compute
    modules: tuple[tuple[Pattern, Compute | Policy], ...]
    ops: tuple[tuple[str, str], ...]
    activation_dtype: np.dtype
    param_dtype: np.dtype | None
    output_dtype: np.dtype | None
    recompute: bool
    # A policy that version 0.1 pickled lacks these, and takes their defaults.
    attention: str | Callable[..., Any] = "auto"
    chunk_logits: bool = True
    by_use: bool = True
    reduce_dtype: np.dtype = F32

    def __init__(
        self,
        compute: Any,
        *,
        modules: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None,
        ops: Mapping[Any, str] | Iterable[tuple[Any, str]] | None = None,
        activation_dtype: Any = F32,
        param_dtype: Any = None,
        output_dtype: Any = None,
        recompute: bool = True,
        attention: str | Callable[..., Any] = "auto",
        chunk_logits: bool = True,
        by_use: bool = True,
        reduce_dtype: Any = F32,
    ) -> None:
        switches = {"recompute": recompute, "chunk_logits": chunk_logits, "by_use": by_use}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")
        rules = {_pattern(key): _module_rule(value) for key, value in _pairs(modules, "modules")}
        fields = {
            "compute": _compute(compute),
            "modules": tuple(sorted(rules.items(), key=lambda rule: repr(rule[0]))),
            "ops": tuple(sorted(dict(safety.override(*op) for op in _pairs(ops, "ops")).items())),
            "activation_dtype": parse_dtype(activation_dtype, "activation_dtype"),
            "param_dtype": _optional_dtype(param_dtype, "param_dtype"),
            "output_dtype": _optional_dtype(output_dtype, "output_dtype"),
            "attention": _attention(attention),
            "reduce_dtype": parse_dtype(reduce_dtype, "reduce_dtype"),
            **switches,
        }
        vars(self).update(fields)

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype in which matmuls receive operands, before any splitting or quantising."""
        if isinstance(self.compute, FP8):
            return BF16
        return F32 if self.compute == OFF else formats.FORMATS[self.compute].operand_dtype

    def __repr__(self) -> str:
        parts = [repr(self.compute)]
        if self.modules:
            rules = (
                f"{class_names.short_name(key) if isinstance(key, type) else repr(key)}: {value!r}"
                for key, value in self.modules
            )
            parts.append(f"modules={{{', '.join(rules)}}}")
        if self.ops:
            parts.append(f"ops={dict(self.ops)}")
        if self.activation_dtype != F32:
            parts.append(f"activation_dtype={NAMES[self.activation_dtype]!r}")
        for name in ("param_dtype", "output_dtype"):
            if getattr(self, name) is not None:
                parts.append(f"{name}={NAMES[getattr(self, name)]!r}")
        if self.attention != "auto":
            parts.append(f"attention={class_names.full_name(self.attention)}")
        parts += [f"{name}=False" for name in strings.SWITCHES if not getattr(self, name)]
        if self.reduce_dtype != F32:
            parts.append(f"reduce_dtype={NAMES[self.reduce_dtype]!r}")
        return f"Policy({', '.join(parts)})"


def get_policy(policy: PolicyLike, **options: Any) -> Policy:
    """Returns the `Policy` that `policy` spells, with `options` replacing its fields.

    Args:
        policy: A `Policy`, a `jmp.Policy`, a jmp string such as `"p=f32,c=bf16,o=f32"`, a dtype,
            an `FP8` recipe, the name of a format, such as `"bf16"` or `"fp8"`, `"off"`, or an absl
            flag that holds any of those. A name or dtype sets the compute format only. Letter
            case and spaces don't matter. A flag that is not yet parsed is read when it is needed.
        **options: Any of the fields of `Policy`.

    >>> import autoprec
    >>> autoprec.get_policy("compute=Half, output=f32", recompute=False)
    Policy('fp16', output_dtype='f32', recompute=False)
    """
    known = [field.name for field in dataclasses.fields(Policy)]
    for name in options:
        if name not in known:
            hint = suggest("compute" if name.startswith("compute") else name, known)
            raise TypeError(
                f"get_policy has no option {name!r}.{hint} The options are {', '.join(known)}."
            )
    try:
        return read_policy(policy, **options)
    except flags.UnparsedFlagAccessError:
        unread: Any = late.Unread(functools.partial(read_policy, policy, **options))
        return unread


def read_policy(spelling: PolicyLike, **options: Any) -> Policy:
    """Like `get_policy`, for a policy that is needed now."""
    policy = late.value_of(spelling)
    if policy is None and isinstance(spelling, flags.FlagHolder):
        raise ValueError(
            f"--{spelling.name} holds no policy. Pass one such as --{spelling.name}=bf16, or give "
            "the flag a default, which may be 'off'."
        )
    if isinstance(policy, Policy):
        return dataclasses.replace(policy, **options) if options else policy
    if isinstance(policy, jmp.Policy):
        fields = {
            "compute": policy.compute_dtype,
            "param_dtype": policy.param_dtype,
            "output_dtype": policy.output_dtype,
        }
    elif strings.has_fields(policy):
        fields = strings.fields_of(policy)
    else:
        fields = {"compute": policy}
    return Policy(**{**fields, **options})


def uses_fp16(policy: Policy) -> bool:
    """Returns whether fp16 appears anywhere in `policy`, so that gradients need a loss scale."""
    if policy.compute == OFF:
        return False
    dtypes = (
        policy.compute_dtype,
        policy.activation_dtype,
        policy.param_dtype,
        policy.output_dtype,
        policy.reduce_dtype,
    )
    return FP16 in dtypes or any(uses_fp16(get_policy(rule)) for _, rule in policy.modules)


def pattern_name(pattern: Pattern) -> str:
    """Returns a module rule's key as it would be written in code."""
    return repr(pattern) if isinstance(pattern, str) else pattern.__name__


def _compute(value: Any) -> Compute:
    if isinstance(value, FP8):
        return next((name for name, recipe in RECIPES.items() if recipe == value), value)
    if isinstance(value, str):
        name = squash(value).replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        if name in ALIASES:
            return NAMES[ALIASES[name]]
        names = [*formats.names(), OFF]
        for known in names:
            if name.replace("_", "") == known.replace("_", ""):
                return known
        word = "fp8" if name.startswith("float8") else name
        hint = suggest(word, [*names, *ALIASES]) if word not in np.sctypeDict else ""
        raise ValueError(f"{value!r} is not a compute format.{hint} Use one of {', '.join(names)}.")
    if isinstance(value, (np.dtype, type)):
        return _compute(np.dtype(value).name)
    raise TypeError(
        f"{value!r} is not a policy. Pass a name such as 'bf16', a dtype, or the result of "
        "autoprec.get_policy."
    )


def _attention(value: Any) -> str | Callable[..., Any]:
    fix = f"Use one of {', '.join(_ATTENTIONS)}, or a function like jax.nn.dot_product_attention."
    if isinstance(value, str):
        if squash(value) in _ATTENTIONS:
            return squash(value)
        raise ValueError(f"attention={value!r} is unknown.{suggest(value, _ATTENTIONS)} {fix}")
    if not callable(value) or type(value).__hash__ is None:
        raise TypeError(f"attention={value!r} is neither a name nor a hashable function. {fix}")
    return value


def _optional_dtype(value: Any, what: str) -> np.dtype | None:
    return None if value is None else parse_dtype(value, what)


def _pairs(value: Any, what: str) -> list[tuple[Any, Any]]:
    try:
        return list(dict(() if value is None else value).items())
    except (TypeError, ValueError):
        example = "{'head': 'f32'}" if what == "modules" else "{'tanh': 'full'}"
        raise TypeError(f"{what}={value!r} is not a dict. Pass one like {example}.") from None


def _pattern(key: Any) -> Pattern:
    if isinstance(key, type):
        return key
    if not isinstance(key, str):
        raise TypeError(
            f"The module rule {key!r} is neither a class nor a path. Use a module class such as "
            "hk.Linear, or a glob such as 'block_*/mlp'."
        )
    if not key.strip("/ "):
        raise ValueError(f"The module rule {key!r} is an empty path. Name a module, or use '*'.")
    return key.strip("/ ")


def _module_rule(value: Any) -> Compute | Policy:
    is_whole = isinstance(value, (Policy, jmp.Policy)) or strings.has_fields(value)
    rule = read_policy(value) if is_whole or late.is_late(value) else _compute(value)
    if getattr(rule, "compute", rule) == OFF:
        raise ValueError(
            "A module rule cannot be 'off'. Use 'f32', or put autocast(enabled=False) inside "
            "that module."
        )
    return rule
