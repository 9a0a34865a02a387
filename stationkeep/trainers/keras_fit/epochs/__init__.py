"""The epochs of a `fit`: their steps, their validation, and Keras's callbacks around both."""
