"""What users construct. The public names are exported by `stationkeep` itself."""

import lazy_loader

# Orbit's programs reach these as attributes.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["controller", "runner", "standard_runner"])
