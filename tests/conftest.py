import os

import jax

# Subprocesses that tests start choose their own devices, so this is not an environment variable.
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("MPLBACKEND", "Agg")
