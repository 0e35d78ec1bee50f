"""Matmul formats. Each knows how to run one matmul.

Importing this folder imports every file in it, so a new format is one new file that calls
`_policy.formats.register`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
