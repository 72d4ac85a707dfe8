"""The linear-Gaussian region."""
