"""Every use of JAX's internals, and every difference between its releases."""

import gc

from jax.extend.core import Primitive


def primitive_names() -> set[str]:
    """Returns the name of every primitive defined so far. JAX keeps no register of them."""
    return {item.name for item in gc.get_objects() if issubclass(type(item), Primitive)}
