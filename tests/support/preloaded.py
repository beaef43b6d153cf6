"""What the fork server imports, once, so that the processes which it starts need not."""

import gc

import torch._dynamo
import torch.profiler  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers  # noqa: F401

import grpo.commands.check
import grpo.commands.evaluate
import grpo.commands.generator
import grpo.learner.distributed.sharding
import grpo.orchestrator.distributed
import grpo.orchestrator.lifecycle
import grpo.orchestrator.reinforcement
import grpo.orchestrator.warm_start  # noqa: F401
import tests.support.forked  # noqa: F401

gc.freeze()  # a collection would write to every object, and so copy the pages that the processes share
