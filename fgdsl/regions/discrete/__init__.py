"""The finite-discrete region."""
