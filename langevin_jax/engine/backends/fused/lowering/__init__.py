"""Translation of a jaxpr into a tensor graph, by one rule per primitive."""
