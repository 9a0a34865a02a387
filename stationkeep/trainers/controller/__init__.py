"""`Controller`, and the rest of Orbit's interface."""

import lazy_loader

# Orbit's programs reach these as attributes of the package.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["controller", "standard_runner"])
