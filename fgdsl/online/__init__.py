"""Going on from a posterior: prediction and streaming.

A posterior leaves a `state`, made of `blocks`, `chains` and a `clock`. `appending` puts new data behind it, and the
`sequel` runs on from there, unless one of the `shortcuts` serves. `storage` is the file format.
"""
