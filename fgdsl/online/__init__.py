"""Going on from a posterior: prediction and streaming."""
