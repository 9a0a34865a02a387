"""`CustomLoop`, which protects a `for` loop that the user has written."""
