"""From a file to a prepared graph: reading, shape inference, constant folding and dead-code elimination."""
