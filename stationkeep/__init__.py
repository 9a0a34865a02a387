"""Keeps a TensorFlow training run on course."""

import lazy_loader

from stationkeep import _keras_loading

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_keras_loading.register_when_imported()
