"""Runs a Python program and its tests in two sandboxes, so that the program can't reach its verdict.

The tests run in a process of their own (tester.py), and call the program in another (program.py) over a socket
(peer.py). Plain values cross as copies (values.py). Any other object stays where it is, and the other side gets a
stand-in for it (stand_ins.py). Some copies are kept alike (links.py), as is what tests patch (surroundings.py).
"""
