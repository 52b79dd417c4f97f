"""The file formats. Each reads into, and writes from, arrays of one kind of position."""
