"""Which policy holds where: by block, by module and by named scope."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autoprec import _jax
from autoprec._cast.marks import Label, Mark, Note, mark
from autoprec._policy.matching import matching_rules, nested_policy
from autoprec._policy.policy import Compute, Pattern, Policy, pattern_name
from autoprec._policy.uses import Use


@dataclasses.dataclass(frozen=True)
class Report:
    """Set while a report traces; see `context.reporting`. `depth` counts the enabled blocks."""

    override: Callable[[Policy, int], Policy] | None = None
    matmul: Callable[..., Any] | None = None
    depth: int = 0


@dataclasses.dataclass(frozen=True)
class Region:
    """Everything about the surrounding blocks that can change a trace.

    Attributes:
        policy: The policy in force; None where autocast is disabled.
        block: The innermost block's policy, before any module rule.
        origin: The module rule that chose `policy`, if one did.
        eager: Whether the outermost block was opened outside any jit or scan.
        custom_rules: Whether the transformations around the block take a `custom_jvp`.
        depth: How many enabled blocks are around the innermost one.
        explicit: Whether the innermost block is an exception inside another.
        use: The rule by use that a loop around the op, or a later op, calls for.
        report: See `Report`.
    """

    policy: Policy | None = None
    block: Policy | None = None
    origin: str = ""
    eager: bool = False
    custom_rules: bool = True
    depth: int = 0
    explicit: bool = False
    use: Use | None = None
    report: Report | None = None

    @property
    def has_own_format(self) -> bool:
        """Whether a module rule or an inner block set the format, which beats the rules by use."""
        return self.explicit or bool(self.origin)

    def inside(self, rule: Compute | Policy, origin: str) -> Region:
        """Returns the region inside a module that `rule` applies to."""
        assert self.policy is not None
        return dataclasses.replace(self, policy=nested_policy(self.policy, rule), origin=origin)

    def match(self, path: Sequence[str], cls: type | None = None) -> tuple[Region, Any]:
        """Returns the region inside one module or scope, and the rule that matched or None."""
        if self.policy is None or not self.policy.modules:
            return self, None
        keys = matching_rules(self.policy, path, cls)
        if not keys:
            return self, None
        MATCHED.update((self.block, key) for key in keys)
        rule = dict(self.policy.modules)[keys[0]]
        return self.inside(rule, pattern_name(keys[0])), rule


# The current thread's `Region`. As a user context it is part of every JAX cache key; otherwise a
# warm jit cache would skip both our trace and the module interceptors.
CURRENT = jax.make_user_context(None)

# The rules that have ever matched. A cached trace runs no interceptor, so one block cannot tell.
MATCHED: set[tuple[Policy | None, Pattern]] = set()


@dataclasses.dataclass(frozen=True)
class Site:
    """Where one op stands.

    Attributes:
        region: The blocks and modules around it.
        path: The named scopes around it.
        differentiated: Whether autodiff inside the block produced it.
        checkpointed: Whether something around it already decides what the backward pass saves.
        handled: The mark of an inner block that has decided the op.
        custom_rule: The kind of custom derivative rule around it; see `Matmul`.
    """

    region: Region
    path: tuple[str, ...] = ()
    differentiated: bool = False
    checkpointed: bool = False
    handled: Mark | None = None
    custom_rule: str = ""

    @property
    def policy(self) -> Policy:
        assert self.region.policy is not None
        return self.region.policy

    def mark(self, rule: str, reason: str, format: str = "", use: str = "") -> Mark:
        """Returns the mark for a decision made here."""
        return mark(rule, reason, self.region.origin, self.region.policy, format, use)

    def descend(self, stack: Sequence[Any]) -> Site:
        """Returns the site inside these further entries of a name stack."""
        if not stack:
            return self
        region, path, differentiated, handled = (
            self.region, self.path, self.differentiated, self.handled,
        )  # fmt: skip
        for entry in stack:
            if isinstance(entry.name, Mark):
                handled = entry.name
            elif isinstance(entry.name, (Note, Label)):
                continue
            elif _jax.is_scope(entry):
                for name in entry.name.split("/"):
                    path = (*path, name)
                    region, _ = region.match(path)
            elif type(entry.name) is str and entry.name in ("jvp", "transpose"):
                differentiated = True
        return dataclasses.replace(
            self, region=region, path=path, differentiated=differentiated, handled=handled
        )
