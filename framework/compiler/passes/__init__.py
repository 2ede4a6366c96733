"""Graph-to-graph passes. Each builds a new graph, and leaves the old one as it was."""
