"""Graph-to-graph passes. Each replays a graph into a new one and leaves the old one as it was."""
