"""Policies and loss scales as one line of Python syntax, read back without `eval`.

Flagfiles store this text, so whatever `write` has ever returned must stay readable.
"""

import ast
import dataclasses
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np

from autoprec._policy import fp8
from autoprec._policy.dtypes import suggest
from autoprec._policy.policy import Policy, get_policy
from autoprec._training.loss_scale import DynamicLossScale, StaticLossScale

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Policy": get_policy,
    "get_policy": get_policy,
    "DynamicLossScale": DynamicLossScale,
    "StaticLossScale": StaticLossScale,
    **{
        name: item
        for name, item in vars(fp8).items()
        if isinstance(item, type) and dataclasses.is_dataclass(item)
    },
}
_IMPORT_ALIASES = {
    "hk": "haiku",
    "nn": "flax.linen",
    "nnx": "flax.nnx",
    "eqx": "equinox",
    "jnp": "jax.numpy",
}


def write(value: Any) -> str:
    """Returns ASCII text that `read` turns into `value`. Every field is spelt out."""
    if isinstance(value, Policy):
        fields = {**vars(value), "modules": dict(value.modules), "ops": dict(value.ops)}
        return _write_call("Policy", [fields.pop("compute")], fields)
    if isinstance(value, type):
        return _import_path(value)
    if _CONSTRUCTORS.get(type(value).__name__) is type(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _write_call(type(value).__name__, [], fields)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write(key)}: {write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + "".join(f"{write(item)}, " for item in value) + ")"
    if isinstance(value, np.dtype):
        return repr(value.name)
    if value is None or type(value) in (str, bool, int, float):
        return ascii(value)
    raise ValueError(
        f"{value!r} cannot be written in a flag, since no text would rebuild it. "
        "Use autoprec's own classes, or set it in code."
    )


def read(text: str) -> Any:
    """Returns the value of an expression made of literals, dotted class names and our classes."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(
            f"Cannot read {text!r}: {error.msg}. Write it as in Python, quoted for the shell."
        ) from None
    return _evaluate(tree.body)


def _write_call(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    parts = [*map(write, args), *(f"{key}={write(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(parts)})"


def _import_path(cls: type) -> str:
    """Returns the shortest path to `cls`: `haiku.Linear` outlives `haiku._src.basic.Linear`."""
    packages = cls.__module__.split(".")
    public = [name for name in packages if not name.startswith("_")]
    for parents in (*(public[: n + 1] for n in range(len(public))), packages):
        path = ".".join([*parents, cls.__qualname__])
        try:
            if _resolve(path) is cls:
                return path
        except ValueError:
            continue
    raise ValueError(
        f"The class {cls.__qualname__} cannot be written in a flag, since it cannot be imported "
        "by name. Define it at the top level of a module, or select it by a path rule."
    )


def _resolve(path: str) -> Any:
    first, dot, rest = path.partition(".")
    try:
        return pkgutil.resolve_name(_IMPORT_ALIASES.get(first, first) + dot + rest)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import {path} ({error}). Name a class with its module, as in haiku.Linear, "
            "and put quotes around paths and formats."
        ) from None


def _evaluate(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(base, ast.Pow(), exponent):
            return math.pow(_evaluate(base), _evaluate(exponent))
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_evaluate, keys), map(_evaluate, values), strict=True))
        case ast.Name() | ast.Attribute():
            return _resolve(ast.unparse(node))
        case ast.Call(function, args, keywords):
            name = ast.unparse(function).removeprefix("autoprec.")
            if name not in _CONSTRUCTORS:
                raise ValueError(
                    f"A flag cannot call {name}.{suggest(name, _CONSTRUCTORS)} "
                    f"Use one of {', '.join(_CONSTRUCTORS)}."
                )
            kwargs = {str(keyword.arg): _evaluate(keyword.value) for keyword in keywords}
            return _CONSTRUCTORS[name](*map(_evaluate, args), **kwargs)
    found = "**" if node is None else ast.unparse(node)
    raise ValueError(f"A flag cannot hold the expression {found}. Write out its value.")
