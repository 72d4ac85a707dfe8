"""The example models, which are installed as fgdsl.examples."""
