"""Writes a policy as code to paste."""

import re
import sys
from typing import Any

from autoprec._frameworks.registry import FRAMEWORKS
from autoprec._policy.policy import Pattern, Policy, get_policy

_WIDTH = 80


def policy_source(policy: Policy) -> str:
    """Returns an expression for `policy`, given `autoprec` and its modules' usual imports."""
    bare = _qualified(get_policy(policy, modules={})).removesuffix(")")
    rules = [f"{_pattern(key)}: {_rule(rule)}" for key, rule in policy.modules]
    if not rules:
        return f"{bare})"
    one_line = f"{bare}, modules={{{', '.join(rules)}}})"
    if len(one_line) <= _WIDTH:
        return one_line
    return "\n    ".join([f"{bare}, modules={{", *(f"{rule}," for rule in rules)]) + "\n})"


def _rule(rule: Any) -> str:
    return policy_source(rule) if isinstance(rule, Policy) else _qualified(rule)


def _qualified(value: Any) -> str:
    return re.sub(r"\b(?=(Policy|FP8|Scaled)\()", "autoprec.", repr(value))


def _pattern(key: Pattern) -> str:
    if isinstance(key, str):
        return repr(key)
    for framework in FRAMEWORKS:
        for module, alias in framework.aliases.items():
            is_its_own = key.__module__.startswith(module.split(".")[0])
            if is_its_own and key is getattr(sys.modules.get(module), key.__name__, None):
                return f"{alias}.{key.__name__}"
    return key.__name__
