"""Confines what the model writes, with Landlock and seccomp, which need no privileges. Only `__all__` is public.

There are two degrees. A program under test can reach nothing but its own folder: see client.py and server.py.
Agents, environments and tools are the user's code, and keep the network and the project: see confinement.py.
"""

from grpo.sandbox.commands import Finished, run

__all__ = ["Finished", "run"]
