"""Chains that run one step at a time: which unknowns are points, the node of each statement, and their steps."""
