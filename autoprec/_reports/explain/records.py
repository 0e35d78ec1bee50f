"""The data that `explain` finds."""

import dataclasses

from autoprec._policy.policy import Policy


@dataclasses.dataclass(frozen=True)
class OpReport:
    """One floating-point op. Casts and ops that only move data are left out.

    Attributes:
        name: The primitive's name.
        module: The path of its module, or "".
        source: Its `"file:line"`.
        dtype: What it runs in: a dtype such as `"f32"`, or a matmul format such as `"fp8"`.
        flops: Two a multiply-add for a matmul, else one an element, over all iterations of a scan.
        rule: The safety list's rule that decided it, or "" outside autocast.
        reason: Why it got that rule and dtype.
        module_rule: The module rule in force, or "".
        use: The rule by use that changed a matmul, such as `"router"`, or "".
        backward: Whether it runs in the backward pass.
        is_matmul: Whether it is a dot or a convolution.
        is_narrow: Whether its operands have at most 16 bits.
    """

    name: str
    module: str
    source: str
    dtype: str
    flops: int
    rule: str
    reason: str
    module_rule: str
    use: str
    backward: bool
    is_matmul: bool
    is_narrow: bool


@dataclasses.dataclass(frozen=True)
class Hazard:
    """Sensitive maths in 16 bits: a "softmax", "sum", "running total" or other "sensitive op".

    Where a rule by use saw a risk and could not act, the `kind` is the name of that rule.
    """

    kind: str
    name: str
    dtype: str
    module: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Remark:
    """A rewrite, a rule or a call, by `name`, and what there is to say of it at one place."""

    name: str
    module: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Found:
    """What a traced program runs in which precision.

    Attributes:
        ops: Each op, in the program's order.
        fallbacks: The narrow matmuls that the policy's format declined, as FP8 does small ones.
        hazards: Sensitive maths that runs in 16 bits.
        hidden: The calls that hold float32 matmuls which autocast cannot reach.
        rewrites: The rewrites that fired, in either pass.
        declined: Those that found their pattern, and left it as written.
        duplicates: Those whose written-out copy runs too.
        saved_bytes: What the forward pass keeps for the backward pass, besides its arguments;
            None if there can be no backward pass.
        plain_saved_bytes: The same without autocast; None if that is unknown or the same program.
        plain_is_float32: Whether that program has no 16-bit value.
        policy: The policy that most matmuls run under, or None.
        notes: What the figures leave out.
    """

    ops: tuple[OpReport, ...]
    fallbacks: tuple[OpReport, ...]
    hazards: tuple[Hazard, ...]
    hidden: tuple[Remark, ...]
    rewrites: tuple[Remark, ...]
    declined: tuple[Remark, ...]
    duplicates: tuple[Remark, ...]
    saved_bytes: int | None
    plain_saved_bytes: int | None
    plain_is_float32: bool
    policy: Policy | None
    notes: tuple[str, ...]

    @property
    def matmul_flops(self) -> int:
        """The FLOPs of all dots and convolutions."""
        return sum(op.flops for op in self.ops if op.is_matmul)

    @property
    def wide_matmuls(self) -> tuple[OpReport, ...]:
        """The matmuls whose operands have more than 16 bits, each with its `reason`."""
        return tuple(op for op in self.ops if op.is_matmul and not op.is_narrow)

    @property
    def narrow_share(self) -> float:
        """The share of `matmul_flops` that is narrow, from 0 to 1. It is 0 without matmuls."""
        narrow = sum(op.flops for op in self.ops if op.is_matmul and op.is_narrow)
        return narrow / (self.matmul_flops or 1)
