"""Each region in turn, given one value of everything else: drawn for Gibbs sampling, or maximised for a mode.

The generated messages are the usual ones. A region just hands on a belief that is certain of its value.
"""
