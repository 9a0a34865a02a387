"""Every private TensorFlow or Keras name that the package touches, one module a subject."""
