"""Refuses settings that ask for more than the machine or the model has. Nothing here needs torch."""

from dataclasses import dataclass

from grpo.config.root import Config
from grpo.errors import InputError
from grpo.learner import host_memory
from grpo.workers.code_files import CodeFiles

# A worker takes 30 MB before it has loaded any of the users' code, and hardly any code takes less than 10 MB.
_LEAST_PROCESS_BYTES = 40e6
_LEAST_SHARING_BYTES = 0.25e6  # for an episode of an `async def` agent, with its client


@dataclass(frozen=True)
class _Workers:
    key: str
    count: int
    bytes_each: float

    @property
    def bytes(self) -> float:
        return self.count * self.bytes_each


def workers_bytes(config: Config) -> float:
    """Returns the least memory that the processes take which the settings ask for by number."""
    return sum(workers.bytes for workers in _asked_for(config))


def check_workers(config: Config, room: float | None = None) -> None:
    """Refuses more processes than `room` bytes hold, which by default are those that are free here."""
    room = host_memory.free_bytes() if room is None else room
    needed = workers_bytes(config)
    if needed <= room:
        return
    largest = max(_asked_for(config), key=lambda workers: workers.bytes)
    most = largest.count - int((needed - room) // largest.bytes_each) - 1
    cure = f"Set it to well under {most:,}" if most > 1 else "Lower it and the other `workers`"
    raise InputError(
        f"{largest.key}: is {largest.count:,}. The run's workers would take {needed / 1e9:,.1f} GB of memory or more, "
        f"and there are {room / 1e9:,.1f} GB. {cure}, or remove it for the default."
    )


def _asked_for(config: Config) -> list[_Workers]:
    """Lists this machine's pools whose size is set. Jobs of one role that ask for the same number share a pool."""
    if config.workers.ray:
        return []
    pools: dict[tuple[str, int], _Workers] = {}
    for task in config.by_task.values():
        counts = {f"rewards.{reward.name}": reward.workers for reward in task.rewards}
        counts["environment"] = task.environment.workers if task.environment else None
        counts["agent"] = task.agent.workers if task.agent else None
        for key, count in counts.items():
            if count:
                role = key.partition(".")[0]
                may_share = role == "agent" and task.agent and _may_be_async(task.agent.use)
                bytes_each = _LEAST_SHARING_BYTES if may_share else _LEAST_PROCESS_BYTES
                pools.setdefault((role, count), _Workers(task.key(f"{key}.workers"), count, bytes_each))
    return list(pools.values())


def _may_be_async(use: str | None) -> bool:
    """Says whether an agent may be an `async def`, without running its file. A command is none."""
    if not use:
        return False
    own_file = b"".join(CodeFiles(use).code[:1])
    plain_definition = f"\ndef {use.rpartition(':')[2]}(".encode()
    return plain_definition not in b"\n" + own_file


def check_agents_context(config: Config, of_the_model: int | None) -> None:
    for task in config.by_task.values():
        wanted = task.agent.max_context if task.agent else None
        if wanted and of_the_model and wanted > of_the_model:
            raise InputError(
                f"{task.key('agent.max_context')}: is {wanted:,}, beyond the model's context of {of_the_model:,} "
                f"tokens. Set it to {of_the_model} or less."
            )


def check_ranks(config: Config, ranks: int) -> None:
    """Refuses a number of the learner's ranks that does not make whole teams for context parallelism."""
    size = config.learner.context_parallel
    if ranks % size:
        cure = "to 1" if ranks == 1 else f"to a number that divides {ranks}"
        raise InputError(f"{context_parallel_needs(size)} This run has {ranks}: start more, or set it {cure}.")


def context_parallel_needs(size: int) -> str:
    return (
        f"learner.context_parallel: is {size}, so the learner's ranks must be a multiple of {size}, as with "
        f"`GRPO_RANKS={size} launch/torchrun.sh CONFIG`."
    )
