"""Every use of JAX's internals, and every difference between its releases.

JAX has no public form of these yet. Each can go when `jax.extend` gains one.
"""

from autoprec._jax.branching import *
from autoprec._jax.capture import *
from autoprec._jax.cudnn import *
from autoprec._jax.deferring import *
from autoprec._jax.hardware import *
from autoprec._jax.jaxprs import *
from autoprec._jax.lowering import *
from autoprec._jax.ops import *
from autoprec._jax.partitioning import *
from autoprec._jax.rebinding import *
from autoprec._jax.rules import *
from autoprec._jax.source import *
from autoprec._jax.traces import *
from autoprec._jax.types import *
from autoprec._jax.walker import *
