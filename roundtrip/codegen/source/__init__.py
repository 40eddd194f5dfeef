"""The standalone file that `to_source` writes. `load` runs none of this."""
