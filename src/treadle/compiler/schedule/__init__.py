"""Decides which nests run together on tiles of rows, in what order, and on which threads."""
