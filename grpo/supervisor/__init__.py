"""Owns every task, thread and child process of a run, watches its progress, and ends it."""

from grpo.supervisor.child import Child
from grpo.supervisor.core import Background, Failure, Stop, Supervisor
from grpo.supervisor.heartbeat import Heartbeat
from grpo.supervisor.sync import Condition, Gate
from grpo.supervisor.thread import Thread
from grpo.supervisor.watch import Wait

__all__ = ["Background", "Child", "Condition", "Failure", "Gate", "Heartbeat", "Stop", "Supervisor", "Thread", "Wait"]
