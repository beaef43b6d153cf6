"""Stores the set of tokens that the generator chose among, at one place of a completion.

A set is a short `bytes`: its ids, or one bit for each id if that is shorter. The places at which a grammar allows the
same tokens share one object, in memory and in a pickle. So a place usually costs a pointer, or 4 bytes a kept token.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

ALLOWED = "allowed"  # the name of the array with a set for each token; a free completion has none

TokenSet = bytes
EVERY_TOKEN = b""  # an array's zero, as for a free turn beside a constrained one

_IDS = b"i"
_BITS = b"b"


def of_ids(token_ids: ArrayLike) -> TokenSet:
    ids = np.asarray(token_ids, np.int32)
    span = int(ids.max(initial=0)) + 1
    if len(ids) == 1 or ids.nbytes <= span // 8:
        return _IDS + ids.tobytes()
    flags = np.zeros(span, bool)
    flags[ids] = True
    return _BITS + np.packbits(flags, bitorder="little").tobytes()


def of_bits(bits: bytes) -> TokenSet:
    """Takes a bit for each id, the lowest first."""
    return of_ids(np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")))


def listed_ids(tokens: TokenSet) -> NDArray[np.int32]:
    """Returns the ids of a set that is stored as ids, and none for another set."""
    return np.frombuffer(tokens[1:] if tokens.startswith(_IDS) else b"", np.int32)


def stored_bits(tokens: TokenSet) -> NDArray[np.uint8]:
    """Returns the bits of a set that is stored as bits, and none for another set."""
    return np.frombuffer(tokens[1:] if tokens.startswith(_BITS) else b"", np.uint8)
