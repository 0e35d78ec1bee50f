"""What a rewrite is: a way to find a window, and a pure function from it to a replacement."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from autoprec._policy.policy import Policy
from autoprec._rewrites.tape import Step, Tape
from autoprec._rewrites.window import Cut, Window


class Declined(NamedTuple):
    """A window that has the pattern and is left as written. `explain` gives the reason."""

    reason: str


class Replacement(NamedTuple):
    """Plain JAX from a window's inputs to its results, and what `explain` should say of it."""

    run: Callable[..., Sequence[Any]]
    reason: str


Find: TypeAlias = Callable[[Tape, Step], Cut | None]
Plan: TypeAlias = Callable[[Window, Policy], Replacement | Declined | None]


class Rewrite(NamedTuple):
    name: str
    find: Find
    plan: Plan
    wanted: Callable[[Policy], bool]
    sees_gradients: bool


REWRITES: list[Rewrite] = []


def rewrite(
    name: str,
    *,
    find: Find,
    wanted: Callable[[Policy], bool],
    sees_gradients: bool = False,
) -> Callable[[Plan], Plan]:
    """Registers a plan. Every module of this folder is imported, so nothing else must name it.

    Args:
        name: What `explain` calls the rewrite.
        find: Is offered each step before it is bound, so it must refuse most of them quickly.
        wanted: Whether a policy has the rewrite on.
        sees_gradients: Whether it is also offered the steps of a `jax.grad` inside the block,
            which it must decline.
    """

    def register(plan: Plan) -> Plan:
        REWRITES.append(Rewrite(name, find, plan, wanted, sees_gradients))
        return plan

    return register
