"""The ways in, one folder each. The public names are exported by `stationkeep` itself."""

import lazy_loader

# Orbit's programs reach it as an attribute of the package.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["runner"])
