"""Every private TensorFlow or Keras name that the package uses. docs/private-names.md lists the modules."""
