"""Plans repairs on the graph, and applies a plan to a live model or to source."""
