"""Keeps programs, since recording one costs ten times a call."""

import functools
import weakref

from .program import MOST_PROGRAMS, program_for

_caches: "weakref.WeakSet[ProgramCache]" = weakref.WeakSet()


class ProgramCache:
    """One chain's latest programs, which go when its model does.

    Behind it `program_for` keeps the latest of all chains, for containers that are made anew on each call: slices,
    and DataParallel's replicas.
    """

    def __init__(self) -> None:
        self.find = functools.lru_cache(MOST_PROGRAMS)(program_for)
        _caches.add(self)


def forget_programs() -> None:
    """For tools and tests that change how programs are built."""
    program_for.cache_clear()
    for cache in list(_caches):
        cache.find.cache_clear()
