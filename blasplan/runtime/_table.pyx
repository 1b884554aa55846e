# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""A bounded table of routines, and of the binders that make more.

It needs no lock, so a fork cannot leave one held. Only hashing a key can run Python code, and with
it another thread or Ctrl-C. So the queues alone say what the table holds, and each changes in one
step; a key that is left behind leads to a dropped entry, which counts as absent.
"""

cimport cython

from ._binding cimport Binder

from collections import OrderedDict

from ..core import log

cdef enum:
    MAX_KEYS = 17  # of one entry: its problem, and orders of keywords, kinds of scalar and so on
    MAX_BINDERS = 32  # of one family: alignments, strides, and lengths that are planned otherwise
    FAMILIES_PER_ENTRY = 4
    TIERS = 3
    SHARE = 8  # a higher tier may keep this part of a table that the others have filled


@cython.final
@cython.no_gc
cdef class Series:
    """Counts problems that are alike but for one extent."""


cpdef int tier_of_next(tuple series) except -1:
    """Count one more in each series. The more came before, the likelier it is a passing length."""
    cdef uint64_t longest = 0
    for each in series:
        (<Series?>each).count += 1
        longest = max(longest, (<Series>each).count)
    return (longest > 8) + (longest > 64)


@cython.final
@cython.no_gc
cdef class Entry:
    pass


@cython.final
cdef class Table:
    """The least recently used entry goes first, from the highest tier that exceeds its share."""

    def __init__(self, Py_ssize_t maxsize):
        self.maxsize, self._entries, self._binders = maxsize, {}, OrderedDict()
        self._queues = tuple([OrderedDict() for _ in range(TIERS)])

    def __len__(self):
        cdef Py_ssize_t total = 0
        for queue in self._queues:
            total += len(queue)
        return total

    cdef object routine_for(self, Signature signature):
        key = signature.key()
        cdef Entry entry = self.get(key)
        if entry is not None:
            return entry.value
        if not self._binders:
            return None
        for is_coarse in False, True:
            for binder, series in self._binders.get(signature.family_key(is_coarse), ()):
                routine = (<Binder>binder).bind(signature)
                if routine is not None:
                    self.misses += 1
                    return self.add(key, routine, tier_of_next(series)).value
        return None

    cpdef Entry get(self, key):
        """The entry under a key, which counts as a hit and as a use; or None."""
        cdef Entry entry = <Entry>self._entries.get(key)
        if entry is None or not entry.is_held:
            return None
        self._queues[entry.tier].move_to_end(entry)
        self.hits += 1
        return entry

    cpdef Entry add(self, key, value, int tier=0):
        """The entry under a key: a new one, unless another thread has just made it."""
        cdef Entry entry = <Entry>self._entries.get(key)
        if entry is not None and entry.is_held:
            return entry
        entry = Entry.__new__(Entry)
        entry.value, entry.keys = value, ()
        if 0 < self.maxsize <= len(self):
            self._evict(self.maxsize - 1)
        if self.maxsize:
            self._queues[tier][entry] = None
            entry.is_held, entry.tier = True, tier
            self.link(key, entry)
        return entry

    cpdef link(self, key, Entry entry):
        """Let one more key lead to an entry."""
        if not entry.is_held or self._entries.get(key) is entry:
            return
        if len(entry.keys) >= MAX_KEYS:
            self._unlink(entry.keys[1], entry)
            entry.keys = entry.keys[:1] + entry.keys[2:]
        entry.keys += (key,)
        self._entries[key] = entry

    def add_binder(self, family, Binder binder, tuple series):
        others = self._binders.pop(family, ())[:MAX_BINDERS - 1]
        self._binders[family] = ((binder, series), *others)
        self._trim(self.maxsize)

    cdef int _unlink(self, key, Entry entry) except -1:
        if self._entries.get(key) is entry:
            self._entries.pop(key, None)
        return 0

    cdef int _drop(self, Entry entry) except -1:
        self._queues[entry.tier].pop(entry, None)
        entry.is_held = False
        for key in entry.keys:
            self._unlink(key, entry)
        return 0

    cdef int _trim(self, Py_ssize_t size) except -1:
        while len(self._binders) > FAMILIES_PER_ENTRY * self.maxsize:
            self._binders.pop(next(iter(self._binders)), None)
        while len(self) > max(size, 0):
            share = self.maxsize // SHARE
            queues = [x for x in self._queues if len(x) > share] or [x for x in self._queues if x]
            self._drop(next(iter(queues[len(queues) - 1])))
        return 0

    def _evict(self, Py_ssize_t size):
        start, count = log.clock(), len(self) - size
        self._trim(size)
        log.report(start, "evicted %d of %d plans from a full cache", count, count + size)

    def drop_where(self, predicate):
        """Drop every binder, and the entries whose value meets `predicate`."""
        self._binders = OrderedDict()
        for entry in [entry for queue in self._queues for entry in queue]:
            if predicate((<Entry>entry).value):
                self._drop(entry)

    def clear(self):
        self._binders = OrderedDict()
        self._trim(0)
        self._entries, self.hits, self.misses = {}, 0, 0

    def resize(self, Py_ssize_t maxsize):
        self.maxsize = maxsize
        if len(self) > maxsize:
            self._evict(maxsize)
        self._trim(maxsize)
