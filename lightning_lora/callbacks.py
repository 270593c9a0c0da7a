"""In a checkout, this loads the top-level `callbacks/` as `lightning_lora.callbacks`.

An installed copy has that folder beside this file, and Python then imports the folder in its place.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).parents[1] / "callbacks" / "__init__.py")
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
