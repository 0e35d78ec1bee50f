"""Module rules for each framework. Every file here is imported, and may register one."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

from autoprec._blocks.context import add_hook
from autoprec._frameworks import averages, calls, wrapping
from autoprec._frameworks.registry import FRAMEWORKS
from autoprec._policy.policy import Policy


@contextlib.contextmanager
def _intercept_modules(policy: Policy, decorated: bool) -> Iterator[None]:
    # A decorated function has its own result cast, so its outermost modules are left alone.
    output_dtype = None if decorated else policy.output_dtype
    with contextlib.ExitStack() as stack:
        stack.enter_context(calls.outermost_returns(output_dtype))
        for framework in FRAMEWORKS:
            if framework.intercept and framework.base:
                stack.enter_context(framework.intercept())
        if policy.modules or output_dtype is not None or averages.are_at_risk():
            stack.enter_context(wrapping.intercept())
        yield


for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
add_hook(_intercept_modules)
