"""The named scope that labels each op that autocast has handled.

A scope survives in `eqn.source_info.name_stack` through every transformation. So an outer block
can tell which ops an inner one has already decided, and reports can tell why.
"""

import functools
from collections.abc import Iterable
from typing import Any

from autoprec._policy.policy import Policy


class Mark(str):
    """A scope's name that also carries the decision made for the ops inside it.

    Attributes:
        rule: `"compute"`, `"full"`, `"activation"` or `"keep"`.
        ran_in: The format that a matmul ran in, such as `"bf16"` or `"fp8"`; else empty.
        reason: Why the op got this rule and format.
        origin: The module rule in force, as written in code; empty outside any.
        policy: The policy in force; None for the engine's own bookkeeping.
    """

    rule: str
    ran_in: str
    reason: str
    origin: str
    policy: Policy | None


@functools.lru_cache(maxsize=4096)
def mark(
    rule: str, reason: str, origin: str = "", policy: Policy | None = None, format: str = ""
) -> Mark:
    """Returns the mark for one decision."""
    result = Mark(f"autoprec[{format or rule}]")
    result.rule, result.ran_in, result.reason, result.origin = rule, format, reason, origin
    result.policy = policy
    return result


def last_mark(stack: Iterable[Any]) -> Mark | None:
    """Returns the innermost mark among a name stack's entries."""
    found = None
    for entry in stack:
        if isinstance(entry.name, Mark):
            found = entry.name
    return found


DISABLED = mark("keep", "autocast is disabled here")
RESTORE = mark("keep", "restores the declared type")
RECOMPUTE = mark("keep", "recomputed in the backward pass")
