"""Builds a run's parts, those that find bad input first. Each is entered on the run's one exit stack."""

import logging
from contextlib import AsyncExitStack
from functools import partial, update_wrapper

import torch

from grpo.config.files import dump_config
from grpo.config.root import Config
from grpo.data.order import Order
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.model import hardware
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.orchestrator.loop import Run
from grpo.orchestrator.plan import Plan, log_generator, make_plan
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import in_epochs_of
from grpo.orchestrator.setup import Groundwork
from grpo.rollout.buffer import Buffer
from grpo.rollout.loop import Rollout
from grpo.supervisor import Gate, Thread
from grpo.supervisor.process import release_freed_memory

log = logging.getLogger(__name__)


async def build_run(stack: AsyncExitStack, ground: Groundwork) -> Run:
    config, supervisor, ranks = ground.config, ground.supervisor, ground.ranks or Ranks()
    thread = await stack.enter_async_context(Thread("learner"))
    await ground.scorer.ready()
    plan = await thread.call(make_plan, config, supervisor, ground.data, ground.scorer, ranks.on_this_node)
    _log_learner(plan, ranks)
    log_generator(plan)
    # On a CPU the embedded generator runs only while the learner waits. Each then has all of the cores, and
    # several steps' groups are sampled in one batch.
    turn = Gate(is_open=bool(plan.placement.learner.gpus))
    # A server loads beside the learner, unless they share a GPU: it measures the free memory as it starts.
    if not plan.placement.shares_a_gpu:
        generator = await plan.open_generator(stack, thread, turn)
    stack.callback(torch.set_num_threads, await thread.call(torch.get_num_threads))
    load, devices = update_wrapper(partial(load_learner, ranks), load_learner), plan.placement.learner
    learner = await thread.call(ranks.all, load, plan.source, config, devices, plan.dtype, plan.context)
    if ground.start.checkpoint:
        await thread.call(learner.restore, ground.start.checkpoint, ground.start.position.step)
    if plan.placement.shares_a_gpu:
        generator = await plan.open_generator(stack, thread, turn)
    await generator.load(learner.model, learner.step)

    recorder = Recorder(ground, learner)
    await recorder.begin(dump_config(config))
    order = Order(plan.prompts.usable_ids, config.run.seed, config.data.shuffle)
    # A batch's make-up changes its rounding. Where nothing else depends on timing, this must not either.
    reproducible = plan.kind == "embedded" and config.rollout.max_staleness == 0 and not config.environment
    sampler = plan.sampler(plan.prompts, generator)
    buffer = Buffer(config, order, in_epochs_of(len(order), ground.start.position))
    rollout = Rollout(config, supervisor, buffer, sampler, in_waves=reproducible)
    supervisor.watch.explain_fates, ground.controls.pipeline = rollout.explain_drops, rollout.stages
    return Run(
        config=config,
        supervisor=supervisor,
        controls=ground.controls,
        rollout=rollout,
        evaluation=plan.evaluation(generator),
        generator=generator,
        learner=learner,
        learner_thread=thread,
        recorder=recorder,
        generators_turn=turn,
        uses_vllm=plan.kind != "embedded",
    )


def load_learner(
    ranks: Ranks, source: Source, config: Config, devices: Devices, dtype: torch.dtype, context: int
) -> Learner:
    """On each rank's own thread and GPU. The devices is rank 0's, and the others' are like it."""
    device = torch.device("cuda", torch.cuda.current_device()) if devices.gpus else torch.device("cpu")
    if devices.memory < 1:  # else its cache of freed memory could starve a server that restarts
        torch.cuda.set_per_process_memory_fraction(devices.memory, device)
    if devices.threads:
        torch.set_num_threads(min(devices.threads, torch.get_num_threads()))
    learner = Learner(source, config, device, dtype, context, ranks)
    if devices.gpus:  # the weights passed through the host's memory, which they won't need again
        release_freed_memory()
    return learner


def _log_learner(plan: Plan, ranks: Ranks) -> None:
    device, lora = torch.device(plan.placement.learner.device), plan.config.model.lora
    where = f"{ranks.size} ranks ({device.type})" if ranks.size > 1 else device
    adapters = f", with LoRA of rank {lora.rank}" if lora else ""
    log.info("Learner: %s on %s, in %s%s.", plan.source.name, where, hardware.dtype_name(plan.dtype), adapters)
