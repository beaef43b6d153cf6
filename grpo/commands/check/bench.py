"""Tries one part of a run at a time, and notes its problem where a run would end with it."""

import contextlib
import errno
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from grpo.config import TaskSettings
from grpo.config.root import Config
from grpo.data.stored_cells import RowStore
from grpo.errors import InputError, RunError
from grpo.orchestrator.bounds import bounds_of
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread
from grpo.workers.executor import Executor
from grpo.workers.job import Job

T = TypeVar("T")

TEMPORARY_FILES = "`grpo check` needs room for temporary files. Free space, or set TMPDIR to a folder on another disk."


@dataclass(frozen=True)
class Bench:
    """Runs the trials of `grpo check`, and collects the problems that they find."""

    config: Config
    thread: Thread
    paths: RunPaths
    store: RowStore
    problems: list[str] = field(default_factory=list)
    about: Callable[[str], str] = str  # adds to a problem which task it is about

    def for_task(self, task: TaskSettings) -> Self:
        """Returns a bench that adds to the same list of problems, and names the task in them."""
        return replace(self, about=task.about)

    async def attempt(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Calls a function that blocks. If a run would end with its error, that is noted, and the result is None."""
        try:
            return await self.thread.call(function, *arguments)
        except (InputError, RunError) as error:
            self._note(str(error))
            return None

    @contextlib.contextmanager
    def keeping_the_list(self) -> Iterator[None]:
        """Notes a problem that ends the trials, such as a full disk, so that it hides none of the earlier ones."""
        try:
            yield
        except (InputError, RunError) as error:
            self._end_with(str(error))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._end_with(f"{error.filename or self.paths.root}: {error.strerror}. {TEMPORARY_FILES}")

    @contextlib.asynccontextmanager
    async def isolated(self, knows_columns: bool) -> AsyncIterator[tuple[Supervisor, AsyncExitStack]]:
        """Gives users' code a supervisor of its own, since a worker's failure ends all that its supervisor runs.

        If the data could not be read, its columns are not known. Code that asks for a column is then not blamed.
        """
        async with Supervisor(self.config.supervisor) as supervisor, AsyncExitStack() as stack:
            yield supervisor, stack
        if failure := supervisor.failure:
            if not isinstance(failure.error, InputError | RunError):
                raise failure.error
            lacks_a_column = "it needs `" in str(failure.error)
            if knows_columns or not lacks_a_column:
                self._note(str(failure.error))

    async def load(self, jobs: list[Job], supervisor: Supervisor, stack: AsyncExitStack) -> Executor:
        """Loads the users' code. If that fails, the supervisor has the failure."""
        executor = await stack.enter_async_context(Executor(jobs, bounds_of(self.config), supervisor, self.paths))
        await supervisor.run("loading", executor.ready())
        return executor

    def raise_if_there_are_problems(self) -> None:
        problems = list(dict.fromkeys(self.problems))  # each task finds a problem of the model anew
        if problems:
            noun = "problem" if len(problems) == 1 else "problems"
            listed = "".join(f"\n{number}. {problem}" for number, problem in enumerate(problems, start=1))
            raise InputError(f"{len(problems)} {noun}:{listed}")

    def _end_with(self, problem: str) -> None:
        self._note(f"{problem} The check could go no further.")
        self.raise_if_there_are_problems()

    def _note(self, problem: str) -> None:
        is_named_already = problem.startswith(("model.", "tasks."))
        self.problems.append(problem if is_named_already else self.about(problem))
