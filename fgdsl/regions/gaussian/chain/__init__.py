"""The chain back end: a filter and smoother over whichever elements are in play.

`solver` simplifies the form (`flats`, `inputs`), turns it into small operations (`batches`, `noise`), and puts those in
an order that holds few elements at once (`ordering`, `schedule`). It runs them by the quickest pass that is accurate:

- `scalar`, where one element is held at a time;
- `covariance`, which `continuation` drives, once the start of a long chain has worn off;
- otherwise square roots: `root_filter` changes variables (`root_sources`), and `root_smoother` undoes that.
"""
