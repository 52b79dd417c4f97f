"""The CPU back end: lanes, register blocks, machine code, and the threads that run it."""
