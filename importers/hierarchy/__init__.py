"""The stages that turn a flat Program into a tree of modules. `nest` runs them."""
