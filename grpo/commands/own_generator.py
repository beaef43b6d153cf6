"""Keeps a command that only tries a model away from servers that a run, or anyone else, may be using."""

import logging

from grpo.config import GeneratorConfig
from grpo.config.root import Config
from grpo.generator.vllm.server import find_program

log = logging.getLogger(__name__)


def sampling_here(config: Config) -> Config:
    """Replaces servers elsewhere by one on this machine, as loading weights would spoil a run that uses them."""
    settings = config.generator
    if not settings.urls and not settings.nodes:
        return config
    key = "urls" if settings.urls else "nodes"
    log.info("It samples on this machine, and leaves the servers of generator.%s alone.", key)
    here = settings.model_copy(update={"urls": [], "nodes": 0, "replicas": 1})
    if not find_program(here):
        here = GeneratorConfig(backend="transformers")
    return config.model_copy(update={"generator": here})
