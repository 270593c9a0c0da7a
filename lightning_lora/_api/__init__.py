"""`fit`, `load` and `Run`."""

import warnings

# tqdm says this as torch imports it in a notebook. Its bars work all the same, as text.
warnings.filterwarnings("ignore", "IProgress not found")
