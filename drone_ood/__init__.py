"""Object detectors that are fast on drone imagery."""

import os

# albumentations asks PyPI for a newer version on import, which stalls a machine without a network.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
