"""What generated modules call besides rules and regions.

The `interface` takes the user's `options` and data, which `binding` turns from `columns` into `fields` along `axes`.
The function then uses `checks`, `definitions`, `tables` and the loops of `ep` and `nonlinear`, and returns `results`
that hold `beliefs` and print as a `report`. `forward` and `sampling` draw.
"""
