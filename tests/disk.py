"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def full_after(size):
    """Make every write past `size` bytes of a file fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
