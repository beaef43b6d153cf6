"""Real gloo ranks that join once, and then run one job after another."""

import contextlib
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import psutil

from grpo.learner.distributed.ranks import Ranks
from tests.support.forked import CONTEXT, rank_environments

_SECONDS = 170
_joined = []  # in a rank's process


def _join(environment):
    os.environ.update(environment)
    ranks, _ = Ranks.join(_SECONDS)
    _joined.append(ranks)
    return os.getpid()


def _run(job, *arguments):
    return job(_joined[0], *arguments)


@contextlib.contextmanager
def standing_ranks(size, per_node=None):
    """Yields a function that has every rank call `job(ranks, *arguments)`, and returns what each one got."""
    with rank_environments(size, per_node) as environments, contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, CONTEXT)) for _ in environments]
        joining = [pool.submit(_join, environment) for pool, environment in zip(pools, environments, strict=True)]
        processes = [psutil.Process(one.result(_SECONDS)) for one in joining]

        def run(job, *arguments):
            running = [pool.submit(_run, job, *arguments) for pool in pools]
            try:
                wait(running, _SECONDS, return_when=FIRST_EXCEPTION)
                finished_first = sorted(running, key=lambda one: not one.done())
                for one in finished_first:  # raises the failure, and not the time-out of a rank that waits for it
                    one.result(0)
                return [one.result() for one in running]
            finally:
                if not all(one.done() for one in running):
                    for process in processes:
                        process.kill()

        yield run
