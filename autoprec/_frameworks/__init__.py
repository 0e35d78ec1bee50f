"""Module rules for Haiku, Flax and Equinox. Importing this installs them in every block."""

import contextlib
import sys
from collections.abc import Iterator

from autoprec._blocks.context import add_hook
from autoprec._frameworks import calls, linen, wrapping
from autoprec._frameworks.haiku_transform import transform, transform_with_state
from autoprec._policy.policy import Policy

__all__ = ["transform", "transform_with_state"]


@contextlib.contextmanager
def _intercept_modules(policy: Policy, decorated: bool) -> Iterator[None]:
    # A decorated function has its own result cast, so its outermost modules are left alone.
    output_dtype = None if decorated else policy.output_dtype
    with contextlib.ExitStack() as stack:
        stack.enter_context(calls.outermost_returns(output_dtype))
        if "haiku" in sys.modules:  # Importing Haiku imports Flax too, where that is installed.
            from autoprec._frameworks import haiku

            stack.enter_context(haiku.intercept())
        stack.enter_context(linen.intercept())
        if policy.modules or output_dtype is not None:
            stack.enter_context(wrapping.intercept())
        yield


add_hook(_intercept_modules)
