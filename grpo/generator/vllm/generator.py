"""A pool of vLLM servers. A group goes to the least loaded one that has the newest weights."""

import contextlib
import shutil
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from grpo.config import Config
from grpo.errors import RunError
from grpo.generator.protocol import REQUESTS_OPEN, Reply, Request
from grpo.generator.vllm.client import Unavailable, new_session
from grpo.generator.vllm.files import WeightFiles, scratch_folder
from grpo.generator.vllm.replica import Replica, Shared
from grpo.generator.vllm.server import Serving, new_server
from grpo.placement import Seat
from grpo.supervisor import Child, Supervisor, Thread, Wait

_WRITING = Wait("writing weights for vLLM has taken {seconds} s", "Check the disk of run.dir.")


class VllmGenerator:
    def __init__(self, shared: Shared, replicas: list[Replica], files: WeightFiles, thread: Thread) -> None:
        self._shared, self._replicas, self._files, self._thread = shared, replicas, files, thread

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, supervisor: Supervisor, config: Config, serving: Serving, seats: Sequence[Seat]
    ) -> AsyncIterator["VllmGenerator"]:
        """Starts a server on each seat, or attaches. It is the first `load` that waits for them."""
        run_dir = Path.cwd() / config.run.dir
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            shared = Shared(config.generator, serving, supervisor, await enter(new_session()))
            on_disk = await enter(scratch_folder(run_dir, local=False))
            replicas = [Replica(shared, partial(_attach, url)) for url in config.generator.urls]
            for url in config.generator.urls:  # however the run ends, someone's server is not left paused
                await enter(Child.posting(f"{url}/resume", run_dir / "logs" / "run.log"))
            in_memory = None
            if seats:
                in_memory = await enter(scratch_folder(run_dir, local=True))
                for index, seat in enumerate(seats):
                    log_file = run_dir / "logs" / f"vllm-{index}.log"
                    replicas.append(Replica(shared, partial(new_server, config, serving, seat, in_memory, log_file)))
            thread = await enter(Thread("weight files"))
            await enter(supervisor.service("generator", *(replica.keep_serving() for replica in replicas)))
            yield cls(shared, replicas, WeightFiles(in_memory, on_disk), thread)

    async def load(self, model: PreTrainedModel, version: int) -> None:
        shared, older = self._shared, self._shared.newest
        with shared.supervisor.watch.waiting(_WRITING):
            shared.newest = await self._thread.call(self._files.write, model, version)
        shared.changed.notify()
        await shared.changed.until(self._delivered)
        if older:
            await self._thread.call(shutil.rmtree, older.folder)

    async def generate(self, request: Request) -> Reply:
        try:
            with self._shared.supervisor.watch.waiting(REQUESTS_OPEN):
                return await self._shared.retrying()(self._try, request)
        except Unavailable as error:
            raise RunError(
                f"A request to the generator failed {self._shared.config.max_retries + 1} times; the last: "
                f"{error}. Look at the server's log; if it is only overloaded, raise generator.max_retries."
            ) from error

    def _delivered(self) -> bool:
        """One that is down doesn't hold up the rest: it gets the newest weights when it is back."""
        replicas = self._replicas
        settled = all(replica.serving or (replica.has_served and not replica.up) for replica in replicas)
        return settled and any(replica.serving for replica in replicas)

    async def _try(self, request: Request) -> Reply:
        await self._shared.changed.until(lambda: any(replica.serving for replica in self._replicas))
        serving = [replica for replica in self._replicas if replica.serving]
        return Reply(*await min(serving, key=lambda replica: replica.open_requests).complete(request))


def _attach(url: str) -> tuple[None, str]:
    return None, url
