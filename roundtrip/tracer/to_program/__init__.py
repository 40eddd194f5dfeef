"""From tapes to a Program: the graphs of each class, and the interface."""
