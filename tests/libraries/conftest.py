import os

collect_ignore = [
    "test_libraries.py"
]  # `make test-libraries` installs what it needs, and names it.
os.environ["KERAS_BACKEND"] = "jax"
