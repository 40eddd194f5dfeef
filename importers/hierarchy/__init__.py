"""The stages that turn a flat Program into a tree of modules. `importers.nest` runs them."""
