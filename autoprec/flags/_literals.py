"""Policies and loss scales as one line of Python syntax, read back without `eval`.

Flagfiles store this text, so whatever `write` has ever returned must stay readable.
"""

import ast
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autoprec._policy import class_names, fp8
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
_BY_NAME = (
    "A flag holds a class or a kernel by its name, so define it at the top level of a module, "
    "select a module by a path rule, or set it in code."
)


def write(value: Any) -> str:
    """Returns ASCII text that `read` turns into `value`. Every field is spelt out."""
    if isinstance(value, Policy):
        fields = {**vars(value), "modules": dict(value.modules), "ops": dict(value.ops)}
        return _write_call("Policy", [fields.pop("compute")], fields)
    if callable(value):
        return _write_path(value)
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
        fix = _BY_NAME if "<" in text else "Write it as in Python, quoted for the shell."
        raise ValueError(f"Cannot read {text!r}: {error.msg}. {fix}") from None
    return _evaluate(tree.body)


def _write_call(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    parts = [*map(write, args), *(f"{key}={write(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(parts)})"


def _write_path(item: Any) -> str:
    if path := class_names.import_path(item):
        return path
    name = getattr(item, "__qualname__", repr(item))
    raise ValueError(f"{name} cannot be written in a flag, since it cannot be imported. {_BY_NAME}")


def _power(base: Any, exponent: Any) -> int | float:
    """`base ** exponent`, which overflows at once where Python's would run for hours."""
    try:
        result = math.pow(base, exponent)
    except (OverflowError, ValueError):
        raise ValueError(f"({base})**{exponent} is not a finite number.") from None
    return base**exponent if type(base) is type(exponent) is int else result


def _evaluate(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(base, ast.Pow(), exponent):
            return _power(_evaluate(base), _evaluate(exponent))
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_evaluate, keys), map(_evaluate, values), strict=True))
        case ast.Name() | ast.Attribute():
            return class_names.resolve(ast.unparse(node))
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
