"""Calls and layers that the tracer treats specially. Importing a module registers its patches."""
