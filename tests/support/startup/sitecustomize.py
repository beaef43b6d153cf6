"""Runs as each Python of the tests starts, since this folder is on their PYTHONPATH.

Importing torch and transformers makes a million objects, and by default a quarter of that time goes to looking for
garbage among them.
"""

import gc

gc.set_threshold(50_000)
