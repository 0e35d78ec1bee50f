"""Which policy holds where: by block, by module and by named scope."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast.marks import DISABLED, Label, Mark, Note, mark
from autoprec._policy.dtypes import F32, FP16
from autoprec._policy.matching import matching_rules, nested_policy
from autoprec._policy.policy import Compute, Pattern, Policy, pattern_name
from autoprec._policy.uses import Use, strongest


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
        explicit: Whether the innermost block is an exception inside another.
        report: See `Report`.
        scaled: Whether a loss scale is in force; see `SCALED`.
    """

    policy: Policy | None = None
    block: Policy | None = None
    origin: str = ""
    eager: bool = False
    custom_rules: bool = True
    explicit: bool = False
    report: Report | None = None
    scaled: bool = False

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.policy, self.origin, self.eager, self.explicit))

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

# Whether a loss scale multiplies every gradient that is taken of the code being traced.
SCALED = jax.make_user_context(False)

# The rules that have ever matched. A cached trace runs no interceptor, so one block cannot tell.
MATCHED: set[tuple[Policy | None, Pattern]] = set()


class Change(str):
    """A named scope that changes some fields of the site of the ops inside it."""

    fields: dict[str, Any]


def change(name: str, **fields: Any) -> Change:
    """Returns the scope that sets these fields of a `Site`."""
    result = Change(f"autoprec[{name}]")
    result.fields = fields
    return result


class Site(NamedTuple):
    """Where one op stands.

    Attributes:
        region: The blocks and modules around it.
        path: The named scopes around it.
        differentiated: Whether autodiff inside the block produced it.
        checkpointed: Whether something around it already decides what the backward pass saves.
        handled: The mark of an inner block that has decided the op, or is disabled.
        custom_rule: The kind of custom derivative rule around it; see `Matmul`.
        use: The rule by use that a loop around the op, or a later op, calls for.
        adapter: The rule for a merged adapter, until a pass has taken it out of the weight.
        feeds: For a custom derivative, the rule by use that its results call for.
        surveyed: Whether the uses of its matmuls were read with those of the call around it.
    """

    region: Region
    path: tuple[str, ...] = ()
    differentiated: bool = False
    checkpointed: bool = False
    handled: Mark | None = None
    custom_rule: str = ""
    use: Use | None = None
    adapter: Use | None = None
    feeds: Use | None = None
    surveyed: bool = False

    @property
    def policy(self) -> Policy:
        assert self.region.policy is not None
        return self.region.policy

    @property
    def activation_dtype(self) -> np.dtype:
        """The policy's, unless gradients without a loss scale would underflow in it."""
        dtype = self.policy.activation_dtype
        return F32 if dtype == FP16 and not self.region.scaled else dtype

    @property
    def is_plain(self) -> bool:
        """Whether it may get a custom derivative. Tangents must stay linear, so they may not."""
        derived = self.differentiated or self.custom_rule
        return not derived and not self.handled and self.region.custom_rules

    def mark(self, rule: str, reason: str, format: str = "", use: str = "") -> Mark:
        """Returns the mark for a decision made here."""
        return mark(rule, reason, self.region.origin, self.region.policy, format, use)

    def descend(self, stack: Sequence[Any]) -> Site:
        """Returns the site inside these further entries of a name stack."""
        site = self
        for entry in stack:
            name = entry.name
            if isinstance(name, Mark):
                site = site._replace(handled=name)
            elif isinstance(name, Change):
                rules: Any = {
                    x: strongest((getattr(site, x), name.fields.get(x))) for x in ("use", "feeds")
                }
                site = site._replace(**name.fields | rules)
            elif isinstance(name, (Note, Label)):
                continue
            elif _jax.is_scope(entry):
                for part in name.split("/"):
                    path = (*site.path, part)
                    site = site._replace(path=path, region=site.region.match(path)[0])
            elif type(name) is str and name in ("jvp", "transpose"):
                site = site._replace(differentiated=True)
        return site


def inside(region: Region) -> dict[str, Any]:
    """Returns the fields of a `Site` that change where a block or a module opens this region."""
    return {"region": region, "handled": None if region.policy else DISABLED}
