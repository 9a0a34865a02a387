"""Every private TensorFlow or Keras name that the package uses. docs/contributing/private-names.md lists them."""
