"""Regions: connected parts of a graph in one algebra, closed into a box and solved as a whole."""
