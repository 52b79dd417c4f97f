"""Constants that the recorder does not look into."""


class Opaque:
    """The base of constants that a recorded call may take. They are told apart by identity."""

    __slots__ = ()
