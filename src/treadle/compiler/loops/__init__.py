"""Loop nests over buffers, and how a graph becomes a list of them."""
