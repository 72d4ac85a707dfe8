"""A message-passing compiler for Python."""
