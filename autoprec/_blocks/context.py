"""`autocast`, and the other ways to open a region."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from autoprec import _jax
from autoprec._blocks import entering
from autoprec._blocks.capture import Capture
from autoprec._blocks.eager import OpByOp
from autoprec._cast import misses
from autoprec._cast.region import CURRENT, SCALED, Region, Report, Site
from autoprec._cast.trees import cast_tree
from autoprec._policy import late
from autoprec._policy.policy import OFF, Compute, Policy, PolicyLike, read_policy

P = ParamSpec("P")
T = TypeVar("T")

Hook = Callable[[Policy, bool], contextlib.AbstractContextManager[Any]]

_hooks: list[Hook] = []


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open_blocks: list[tuple[autocast, contextlib.ExitStack]] = []


_thread = _Thread()


class autocast:
    """Runs JAX code in mixed precision: a context manager, and a decorator for any function.

    Matmuls and convolutions run in the policy's compute format, forward and backward, and
    sensitive maths in at least float32. Shapes and dtypes stay as they are without autocast;
    `explain` shows what ran in what. Put it innermost, around the model or the loss. The
    innermost block wins, and a block belongs to the thread that opened it.

    Args:
        policy: Anything that `get_policy` accepts. A flag is read each time the block is entered.
        enabled: If False, the code inside runs as written and needs no policy.

    >>> import autoprec, jax.numpy as jnp
    >>> x = jnp.full((2, 2), 1.001, jnp.float32)
    >>> with autoprec.autocast("bf16"):
    ...     (x @ x)[0]
    Array([2., 2.], dtype=float32)
    """

    def __init__(self, policy: PolicyLike | None = None, *, enabled: bool = True) -> None:
        if not isinstance(enabled, (bool, np.bool_)):
            raise TypeError(f"enabled={enabled!r} is not a bool. Pass True or False.")
        if policy is None and enabled:
            raise TypeError(
                "autocast needs a policy. Write autocast('bf16'), or autocast(enabled=False) to "
                "run code as written."
            )
        read = None if policy is None else late.reader(read_policy, policy)
        self._policy: Callable[[], Policy | None] = read if read and enabled else lambda: None

    def __enter__(self) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(_block(self._policy(), decorated=False))
        _thread.open_blocks.append((self, stack))

    def __exit__(self, *exception: Any) -> None:
        blocks = _thread.open_blocks
        in_order = bool(blocks) and blocks[-1][0] is self
        if any(block is self for block, _ in blocks):
            while blocks[-1][0] is not self:
                blocks.pop()[1].close()
            blocks.pop()[1].__exit__(*exception)
        if not in_order:
            raise RuntimeError(
                "This autocast block is not the innermost one that its thread opened. A block "
                "cannot span a yield or an await; close it before, and open another after."
            )

    def __call__(self, fn: Callable[P, T]) -> Callable[P, T]:
        """Returns `fn` under this policy, with its results in `output_dtype` if that is set."""
        _check_decoratable(fn)

        @functools.wraps(fn, updated=())
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            with _block(self._policy(), decorated=True) as (policy, block):

                def call() -> T:
                    result = fn(*args, **kwargs)
                    return result if policy is None else cast_tree(result, policy.output_dtype)

                if block is None:
                    return call()
                result = entering.returning(block, call)
            return result()

        return wrapped


def current_policy() -> Policy | None:
    """Returns the policy in force here, or None outside autocast and where it is disabled.

    >>> import autoprec
    >>> with autoprec.autocast("half"):
    ...     autoprec.current_policy()
    Policy('fp16')
    """
    return entering.here().region.policy


def add_hook(hook: Hook) -> None:
    """Enters `hook(policy, decorated)` inside every enabled block, to install interceptors."""
    _hooks.append(hook)


@contextlib.contextmanager
def module_region(
    path: Sequence[str], cls: type | None = None, default: Compute | Policy | None = None
) -> Iterator[Compute | Policy | None]:
    """Runs one module call under the rule that matches it, and yields that rule or None.

    Args:
        path: The module's name and its parents', outermost first.
        cls: Its class.
        default: The format that it needs if the policy has no rule for it.
    """
    site = entering.here()
    if site.region.policy is None:
        yield None
        return
    region, rule = site.region.match(path, cls)
    if rule is None and default is not None:
        name = "this module" if cls is None else cls.__name__
        region, rule = region.inside(default, f"{name} (by default)"), default
    # A program that is traced inside an eager block may be lowered without ever reaching it.
    hidden = region.eager and _jax.is_staging(_jax.current_trace(), until=OpByOp)
    if rule is None and not hidden:
        yield None
        return
    if rule is None:
        region = Site(region).descend(_jax.name_stack().stack).region
    with _entered(site, dataclasses.replace(region, eager=False)):
        yield rule


@contextlib.contextmanager
def reporting(
    *,
    override: Callable[[Policy, int], Policy] | None = None,
    matmul: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Traces for a report: the program as it runs under a loss scale, with source lines.

    Args:
        override: Maps each enabled block's policy, and the number of such blocks around it, to
            the policy that it runs.
        matmul: Called as `matmul(format, op, lhs, rhs)` in place of `format.run(op, lhs, rhs)`.
            Both callables become part of JAX's cache keys.
    """
    with CURRENT(Region(report=Report(override, matmul))), SCALED(True):
        yield


@contextlib.contextmanager
def _entered(site: Site, region: Region) -> Iterator[Capture | OpByOp | None]:
    """Yields the block that runs the region, or None if it is part of one that is open."""
    if entering.around():
        with entering.labelled(region):
            yield None
    else:
        with entering.opened(site._replace(region=region)) as block:
            yield block


@contextlib.contextmanager
def _block(
    policy: Policy | None, *, decorated: bool
) -> Iterator[tuple[Policy | None, Capture | OpByOp | None]]:
    site = entering.here()
    report = site.region.report
    if policy is not None and report is not None and report.override is not None:
        policy = report.override(policy, report.depth)
        report = dataclasses.replace(report, depth=report.depth + 1)
    if policy is not None and policy.compute == OFF:
        policy = None
    outer, trace = site.region, _jax.current_trace()
    # A function that is wrapped with the policy around it, as a transformed model may be, is no
    # exception to it.
    again = decorated and policy == outer.policy
    region = Region(
        policy,
        policy,
        eager=not _jax.is_staging(trace),
        custom_rules=outer.custom_rules and _jax.takes_custom_rules(trace),
        explicit=outer.has_own_format if again else outer.policy is not None,
        report=report,
        scaled=SCALED.value,
    )
    with contextlib.ExitStack() as stack:
        if policy is not None:  # What it checks is known once its ops have been cast.
            outermost = entering.around()
            later = outermost.afterwards if isinstance(outermost, Capture) else stack
            later.enter_context(misses.watching(policy, reported=report is not None))
        block = stack.enter_context(_entered(site, region))
        for hook in _hooks if policy is not None else ():
            stack.enter_context(hook(policy, decorated))  # type: ignore[arg-type]
        yield policy, block


def _check_decoratable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"autocast decorates functions, and got a {type(fn).__name__}. For a transformed "
            "Haiku model, use autoprec.transform."
        )
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(f) for test in tests for f in (fn, type(fn).__call__)):
        raise TypeError(
            f"Cannot autocast {getattr(fn, '__name__', fn)!r}: a generator or coroutine runs after "
            "the call has returned. Open a `with autocast(...)` block inside it, between its "
            "yields or awaits."
        )
