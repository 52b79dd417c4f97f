"""The words of memory through which Python, the calling thread and its helpers talk."""

from enum import IntEnum

from treadle.core.threads import MAX_THREADS

WORD = 8
LINE = 16  # Words that one thread writes are this far from those of another.

# What the bridge calls.
PYTHON_API = (
    "PyBool_FromLong",
    "PyBytes_AsString",
    "PyDict_Next",
    "PyErr_Clear",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_FromLongLong",
    "PyObject_CallNoArgs",
    "PyObject_RichCompareBool",
    "PyTuple_GetItem",
    "Py_DecRef",
    "Py_IncRef",
)


class Pool(IntEnum):
    """The words that the threads share."""

    YIELD = 0  # The system's function that gives up the CPU.
    OPENMP = 1  # The address of `core.threads.openmp`.
    LEADER = LINE  # Whether some call is using the helpers.
    FINISHED = 2 * LINE
    ASLEEP = 3 * LINE  # A byte for each helper.
    MAILBOXES = ASLEEP + MAX_THREADS // WORD
    SIZE = MAILBOXES + LINE * (MAX_THREADS + 1)


class Team(IntEnum):
    """The words of one call that OpenMP's threads help with."""

    POOL = 0
    WORKERS = 1
    ARRIVED = 2  # How many threads have taken a number, the caller included.
    IS_DONE = LINE
    SIZE = 2 * LINE


class Mailbox(IntEnum):
    """The words in which the calling thread posts a job for one helper."""

    POSTED = 0
    JOB = 1
    TABLE = 2
    SLOTS = 3


class Call(IntEnum):
    """The words that `run` takes."""

    TABLE = 0
    PROGRAM = 1
    SLOTS = 2
    POOL = 3
    FAILED = 4  # The address of a word that stops the program at the next barrier.
    WORKERS = 5


class Test(IntEnum):
    """What a guard asks of the word that it reads."""

    SAME = 0
    ANY = 1
    DIFFERENT = 2
    EQUAL = 3  # It is an object of the same type that compares equal.


class GuardEntry(IntEnum):
    """The words of one guard in a table."""

    SUBJECT = 0  # The address of a register.
    FUNCTION = 1  # If it is zero, the guard reads the subject's word at the offset `KEY`.
    KEY = 2
    EXPECTED = 3
    TEST = 4
    RESULT = 5  # Likewise.
    IS_OWNED = 6  # Whether the function returns a new reference.
    # If the subject is a dict that has a version: that at which the guard last passed, or else
    # `NO_VERSION`. Zero for any other guard.
    PASSED_AT = 7


NO_VERSION = -1
