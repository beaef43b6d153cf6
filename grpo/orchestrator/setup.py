"""What a run has opened by the time that it needs a model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from grpo.config.root import Config
from grpo.data.rows import Data
from grpo.monitor.console import Console
from grpo.orchestrator.resume import Start
from grpo.rollout.scorer import Scorer
from grpo.service.controls import Controls
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread

if TYPE_CHECKING:
    from grpo.learner.distributed.ranks import Ranks


@dataclass(frozen=True)
class Groundwork:
    config: Config
    supervisor: Supervisor
    folder: RunFolder
    console: Console
    disk_thread: Thread
    checkpoints: Checkpoints
    data: Data
    scorer: Scorer
    start: Start
    controls: Controls
    ranks: "Ranks | None"  # under torchrun
