"""The proof that a model treats each row of a batch as if it were alone."""
