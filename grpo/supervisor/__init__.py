"""Owns every task, thread and child process of a run, watches its progress, and ends it."""

from grpo.supervisor.child import Child
from grpo.supervisor.core import Failure, Lane, Stop, Supervisor
from grpo.supervisor.sync import Changed, Gate
from grpo.supervisor.thread import Thread
from grpo.supervisor.watch import Wait

__all__ = ["Changed", "Child", "Failure", "Gate", "Lane", "Stop", "Supervisor", "Thread", "Wait"]
