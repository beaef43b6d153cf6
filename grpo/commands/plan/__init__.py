"""Runs `grpo check --gpus`, which lays a run out on hardware that is not here, from the model's config alone.

cluster.py reads the hardware, and workload.py the run. search.py lists the layouts that layout.py describes, ranks them
by speed.py's estimates, and takes the first that fits. report.py shows it, with host.py's and launch.py's parts. If
none fits, cures.py finds what would.
"""

from grpo.commands.plan.cluster import Cluster
from grpo.config.files import load_settings
from grpo.config.secrets import secrets_in
from grpo.errors import InputError
from grpo.monitor.console import printable
from grpo.supervisor import masking


def plan(gpus: str, file: str, overrides: list[str]) -> None:
    """Prints the plan, or raises an InputError that says what would fit."""
    cluster = Cluster.named(gpus)
    config = load_settings(file, overrides)
    masking.also_mask(secrets_in(config.model_dump(mode="json")))
    # These import torch, which takes seconds, so errors in the command come first.
    from grpo.commands.plan import cures, report
    from grpo.commands.plan.search import Search
    from grpo.commands.plan.workload import Workload

    search = Search(Workload(config, cluster.card), cluster)
    layout = search.best()
    if not layout:
        raise InputError(cures.explain(search, lambda more: load_settings(file, [*overrides, *more])))
    print(printable(masking.masked(report.describe(search.workload, layout, [file, *overrides]))))
