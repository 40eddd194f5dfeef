"""Carrying new input sizes through a tape that has the old ones folded into its numbers and constants.

`propagation` infers every shape at the new sizes, by the rules in `reshapes`, `indices` and `layers`. If a
number has several readings, `search` keeps those under which the shapes still fit, and asks the user.
`scalars` finds sizes in arithmetic, `tables` rebuilds constants, and `rewrite` changes the tape.
"""

from roundtrip.edit.sizes import indices, layers, reshapes  # noqa: F401
