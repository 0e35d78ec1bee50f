"""Writes a policy as code to paste."""

import re
from typing import Any

from autoprec._policy import class_names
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
    return repr(key) if isinstance(key, str) else class_names.usual_name(key)
