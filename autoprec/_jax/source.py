"""Name stacks and tracebacks: where an op stands in the user's program."""

import contextlib
import os
from typing import Any

import jax
from jax._src import source_info_util

from autoprec._jax.types import Eqn

SourceInfo = source_info_util.SourceInfo
NameStack = source_info_util.NameStack
NO_NAMES = NameStack()
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERNAL = (JAX_FOLDER, _PACKAGE, contextlib.__file__)

# Errors, `explain` and profiles should point at the user's line rather than ours.
source_info_util.register_exclusion(_PACKAGE)


def name_stack() -> Any:
    return source_info_util.current_name_stack()


def user_line(eqn: Eqn) -> str:
    return source_info_util.summarize(eqn.source_info)


def located(traceback: Any, names: Any) -> contextlib.AbstractContextManager[None]:
    """Gives the ops bound inside this name stack, and this traceback unless it is None."""
    return source_info_util.user_context(traceback, name_stack=names)


def is_scope(entry: Any) -> bool:
    """Returns whether a name stack's entry is a named scope rather than a transformation."""
    return isinstance(entry, source_info_util.Scope)


def is_internal_file(filename: str) -> bool:
    return filename.startswith(_INTERNAL)
