"""From a syntax tree and the data's signature to typed statements."""
