"""The factorised back end: Gaussian belief propagation, in which all elements are independent.

Only precisions travel as messages (`variances`). At a fixed point the `means` solve the region's linear system exactly,
so they are found directly, and each cavity's mean follows from them. That removes the slow drift of all means together.
"""
