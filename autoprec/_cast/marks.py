"""The named scope that labels each op that autocast has handled.

A scope survives in `eqn.source_info.name_stack` through every transformation. So an outer block
can tell which ops an inner one has already decided, and reports can tell why.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from autoprec import _jax
from autoprec._policy.policy import Policy


class Mark(str):
    """A scope's name that also carries the decision made for the ops inside it.

    Attributes:
        rule: `"compute"`, `"full"`, `"activation"` or `"keep"`.
        ran_in: The format that a matmul ran in, such as `"bf16"` or `"fp8"`; else empty.
        reason: Why the op got this rule and format.
        origin: The module rule in force, as written in code; empty outside any.
        use: The name of the rule by use that changed a matmul; else empty.
        policy: The policy in force; None for the engine's own bookkeeping.
    """

    rule: str
    ran_in: str
    reason: str
    origin: str
    use: str
    policy: Policy | None


@functools.lru_cache(maxsize=4096)
def mark(
    rule: str,
    reason: str,
    origin: str = "",
    policy: Policy | None = None,
    format: str = "",
    use: str = "",
) -> Mark:
    """Returns the mark for one decision."""
    result = Mark(f"autoprec[{format or rule}]")
    result.rule, result.ran_in, result.reason, result.origin = rule, format, reason, origin
    result.policy, result.use = policy, use
    return result


class Note(str):
    """A scope's name that says what a rewrite or a rule did with the ops inside it.

    Attributes:
        kind: `"fired"`, `"declined"`, `"duplicate"` for ops that run only if something else reads
            what a rewrite replaced, or `"hazard"` for a risk that nothing could be done about.
        name: The rewrite or the rule.
        reason: Why.
    """

    kind: str
    name: str
    reason: str


@functools.lru_cache(maxsize=1024)
def note(kind: str, name: str, reason: str) -> Note:
    """Returns the note for one event."""
    result = Note(f"autoprec[{name}]" if kind == "fired" else f"autoprec[{name}:{kind}]")
    result.kind, result.name, result.reason = kind, name, reason
    return result


class Labels(Note):
    """The scope around a replacement. Equal layers share its trace, so it holds their own labels.

    Attributes:
        here: The name stack that the replacement is bound under.
        steps: The name stack and traceback of each op that it replaces.
    """

    here: Any
    steps: Sequence[Any]


def labels(name: str, reason: str, here: Any = _jax.NO_NAMES, steps: Sequence[Any] = ()) -> Labels:
    """Returns the scope for a replacement."""
    result = Labels(f"autoprec[{name}]")
    result.kind, result.name, result.reason = "fired", name, reason
    result.here, result.steps = here, steps
    return result


class Label(str):
    """The scope that says which of the `Labels` around an op is its own. It spells the index."""


def scoped(eqn: _jax.Eqn, name: str) -> _jax.Eqn:
    """Returns an equation inside one more scope."""
    info = copy.copy(eqn.source_info)
    info.name_stack = info.name_stack.extend(name)
    return eqn.replace(source_info=info)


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
REPLACED = mark("keep", "part of a rewrite")
# The reason in the mark of a jit that is bound whole. Each op in it has the safety list's rule.
WHOLE = "it is float32 already"
