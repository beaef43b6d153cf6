"""A task whose model says scripted turns, with a real tokenizer."""

import json

from grpo.rollout.task import RolloutRequest, Task
from grpo.types import Completion, Prompt, PromptRef
from tests.support import tiny

STOPS = frozenset({tiny.EOS, tiny.END_OF_TURN})
QUESTION = [{"role": "user", "content": "Q"}]


def template(call="", assistant="{{ m.content }}", after_end="\n"):
    tools = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" * bool(call)
    calls = f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
    return (
        f"<s>{tools}{{% for m in messages %}}{{% if m.role == 'assistant' %}}<|assistant|>{assistant}{calls}"
        f"{{% else %}}{{{{ m.role }}}}: {{{{ m.content }}}}{{% endif %}}<|end|>{after_end}{{% endfor %}}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


HERMES = template('<tool_call>{{ {"name": f.name, "arguments": f.arguments} | tojson }}</tool_call>')


class World:
    """The prompts and the generator of a Task. Each episode of a group says its own list of turns."""

    stop_ids = STOPS

    def __init__(self, config, environment, scorer, tokenizer):
        self.tokenizer, self.requests = tokenizer, []
        self.arguments = environment.data_settings.chat_template_args
        self.task = Task("train", self, environment, scorer, config.rollout, seed=0)

    def __getitem__(self, row):
        text = self.tokenizer.apply_chat_template(
            QUESTION, tokenize=False, add_generation_prompt=True, **self.arguments
        )
        return Prompt(QUESTION, self.encode(text), {"answer": row})

    def encode(self, text, **options):
        return self.tokenizer.encode(text, add_special_tokens=False, **options)

    def subset(self, row):
        return "train", 1

    async def generate(self, request):
        self.requests.append(request)
        context, completions = self.tokenizer.decode(request.prompt_ids), []
        turn = context.count("<|assistant|>") - 1
        fitting = [
            s for s in self.scripts if len(s) > turn and all(f"<|assistant|>{t}<" in context + "<" for t in s[:turn])
        ]
        for script in fitting[: request.samples]:
            text = script[turn]
            ids = self.encode(text if text.endswith("</s>") else f"{text}<|end|>")[: request.max_new_tokens]
            reason = "stop" if ids[-1] in STOPS else "length"
            completions.append(Completion(request.prompt_ids, ids, [-1.0] * len(ids), reason, 4 + len(self.requests)))
        return completions

    async def play(self, *scripts, row=1, epoch=0):
        self.scripts, self.task.settings = scripts, self.task.settings.model_copy(update={"group_size": len(scripts)})
        self.group = await self.task.roll_out(RolloutRequest(0, PromptRef(epoch, row), 0), self[row], self)
        return self.group

    async def rewards(self, *scripts, row=1):
        return [episode.reward for episode in (await self.play(*scripts, row=row)).episodes]

    def marked(self, episode):
        """Its text, with what the model wrote in brackets."""
        runs, row = [], self.group.completion_row(episode)
        assert len(episode.training_samples()) == 1
        for token, own in zip(row.token_ids, row.loss_mask, strict=True):
            if not runs or runs[-1][0] != own:
                runs.append((own, []))
            runs[-1][1].append(token)
        return "".join(f"[{self.tokenizer.decode(ids)}]" if own else self.tokenizer.decode(ids) for own, ids in runs)


def hermes(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def results(played, turn):
    (episode,) = (await played.play([turn, "bye"])).episodes
    json.dumps(episode.turns, allow_nan=False)
    return [message["content"] for message in episode.turns if message["role"] == "tool"]
