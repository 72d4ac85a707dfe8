"""Parameters: learned inputs, beliefs in conjugate families, and scalars on a grid.

A program with parameters holds a generator `given(sweep, *parameters)`, which passes all other messages once. `fit`
calls it as often as needed. `sweep` says what it yields.
"""
