"""From a prepared graph to a flat Program, by running each node's rule on proxies."""
