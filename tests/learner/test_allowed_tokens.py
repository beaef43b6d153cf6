"""The learner among the allowed tokens, against the naive reference."""

import pickle
import random

import pytest
import torch

from grpo.generator.grammars import Grammars
from grpo.generator.protocol import Request
from grpo.learner import logprobs
from grpo.learner.distillation import open_teacher
from grpo.model import token_sets
from grpo.model.masks import Masks
from grpo.model.source import Source
from grpo.types import Completion, Episode
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_learner
from tests.learner.test_sharding import flat, gradients_of, on_ranks
from tests.learner.test_supervised_and_distilled import learner_with
from tests.support import naive, tiny
from tests.support.narrowed import STOPS

EVERY = set(range(tiny.VOCABULARY))


class Played:
    """Episodes whose turns are free or narrowed, with sets of every size, and each turn as the reference needs it."""

    def __init__(self, model, noise=0.3, sizes=(1, 2, 5, 100, 259)):
        self._model, self._noise, self._sizes, self._chance = model, noise, sizes, random.Random(0)
        self.turns = []
        plans = [[True], [False], [False, True, False], [True, False], [True, True], [False]]
        samples = [sample for plan in plans for sample in self._episode(plan).training_samples()]
        self.groups = [samples[:4], samples[4:]]

    def _episode(self, plan):
        chance = self._chance
        episode, context = Episode(advantage=chance.gauss(0, 1)), []
        for is_narrowed in plan:
            prompt = [5, 6, 7] if not context else [chance.randrange(tiny.VOCABULARY)]
            sizes = chance.choices(self._sizes, k=7)
            allowed = [set(chance.sample(sorted(EVERY), size)) if is_narrowed else EVERY for size in sizes]
            tokens = [chance.choice(sorted(among)) for among in allowed]
            exact = naive.logprobs_among(self._model, context + prompt, tokens, allowed, TEMPERATURE).tolist()
            noises = [chance.gauss(0, self._noise) * (len(among) > 1) for among in allowed]
            sampled = [logprob + noise for logprob, noise in zip(exact, noises, strict=True)]
            arrays = {"allowed": [token_sets.of_ids(list(among)) for among in allowed]} if is_narrowed else {}
            episode.completions.append(Completion(prompt, tokens, sampled, "stop", 0, bool(context), arrays).first(6))
            self.turns.append((context + prompt, tokens[:6], allowed[:6], sampled[:6], episode.advantage))
            context = context + prompt + tokens[:6]
        return episode

    def logprobs(self, model):
        return torch.cat([naive.logprobs_among(model, *turn[:3], TEMPERATURE) for turn in self.turns])

    @property
    def sampled(self):
        return torch.tensor([logprob for turn in self.turns for logprob in turn[3]])

    @property
    def advantages(self):
        return torch.tensor([turn[4] for turn in self.turns for _ in turn[1]])

    def loss(self, model, extra_advantages=0):
        ratio = torch.exp(self.logprobs(model) - self.sampled)
        return -naive._clipped(ratio, self.advantages + extra_advantages, 0.8, 1.28).mean()

    def entropy(self, model):
        entropies = []
        for prompt, tokens, allowed, *_ in self.turns:
            for row, among in zip(naive.distributions(model, prompt, tokens, TEMPERATURE), allowed, strict=True):
                entropies.append(torch.distributions.Categorical(logits=row[sorted(among)]).entropy())
        return torch.stack(entropies).mean().item()


@pytest.mark.parametrize(
    ("kind", "changes", "micro_batch_tokens"),
    [
        ("llama", {}, 1),
        ("llama", {}, 4096),
        ("bloom", {}, 4096),  # it takes the padded layout
        ("opt", {"word_embed_proj_dim": 64, "ffn_dim": 96, "logit_scale": 3.0}, 4096),  # and this its full logits
    ],
)
def test_the_gradient_and_the_entropy_are_the_naive_ones(tmp_path, kind, changes, micro_batch_tokens):
    model = naive.load(tiny.save(tmp_path, kind, **changes))
    played, learner = Played(model), make_learner(tmp_path, micro_batch_tokens=micro_batch_tokens)
    metrics = learner.backward(played.groups)
    played.loss(model).backward()
    assert_same_gradient(learner, model)
    assert metrics["entropy"] == pytest.approx(played.entropy(model), abs=1e-4)


def test_the_gradient_on_two_ranks(tiny_model):
    model = naive.load(tiny_model)
    played = Played(model)
    [(_, gradients)] = on_ranks(2, tiny_model, {"micro_batch_tokens": 25}, gradients_of, [played.groups])
    played.loss(model).backward()
    expected = flat(naive.gradients(model))
    assert (flat(gradients) - expected).norm() < 5e-5 * expected.norm()


@pytest.mark.parametrize("settings", [{"importance_cap": 2, "updates_per_step": 2}, {"loss": "gspo"}])
def test_the_reference_the_proximal_policy_and_the_check_of_an_update_agree_with_the_generator(tiny_model, settings):
    learner = make_learner(tiny_model, kl_coef=0.1, lr=1e-12, **settings)
    learner.backward(Played(naive.load(tiny_model), noise=0).groups)
    metrics = learner.update()
    assert [metrics[name] for name in ("kl", "logprob_gap", "drift")] == pytest.approx([0, 0, 0], abs=1e-5)


def test_a_local_teacher_is_asked_among_the_same_tokens(tiny_model, tmp_path):
    model, folder = naive.load(tiny_model), tiny.save(tmp_path, "qwen3", seed=1)
    played = Played(model)
    teacher = open_teacher(str(folder), Source.open(str(tiny_model)), 512)
    learner = learner_with(tiny_model, teacher=teacher, teacher_weight=0.5)
    learner.backward(played.groups)
    played.loss(model, 0.5 * (played.logprobs(naive.load(folder)).detach() - played.sampled)).backward()
    assert_same_gradient(learner, model)


def test_a_forced_token_has_no_gradient_at_all(tiny_model):
    forced = Played(naive.load(tiny_model), sizes=[1]).groups[0][0]
    metrics = make_learner(tiny_model, kl_coef=0.1).backward([[forced]])
    assert (metrics["grad_norm"], metrics["logprob_gap"]) == (0, 0)


@pytest.mark.parametrize("scaling", [logprobs.Scaling(1, None, 0.01), logprobs.Scaling(0.5, 1.5, 0.7)])
def test_chunks_of_the_vocabulary_may_have_all_of_a_places_tokens_or_none(scaling):
    torch.manual_seed(0)
    chance = random.Random(0)
    head, hidden = torch.nn.Linear(8, 5003), torch.randn(700, 8, requires_grad=True)  # four chunks, the last short
    sets = [range(5003), [0], [5002], [1471, 1472], range(900), range(4000, 5003), chance.sample(range(5003), 40)]
    stored = [token_sets.EVERY_TOKEN, *map(token_sets.of_ids, sets[1:])]
    rows = torch.arange(700) % len(sets)
    targets = torch.tensor([chance.choice(sets[row]) for row in rows.tolist()])
    ours, entropy = logprobs.chunked_logprobs(hidden, head, targets, scaling, masks=Masks(stored, rows))

    is_allowed = torch.stack([torch.isin(torch.arange(5003), torch.tensor(list(ids))) for ids in sets])[rows]
    logits = head(hidden) * scaling.scale
    logits = scaling.cap * torch.tanh(logits / scaling.cap) if scaling.cap else logits
    plain = torch.distributions.Categorical(logits=(logits / scaling.temperature).where(is_allowed, -torch.inf))
    torch.testing.assert_close((ours, entropy), (plain.log_prob(targets), plain.entropy()), atol=3e-4, rtol=1e-5)
    inputs, outer = (hidden, head.weight, head.bias), torch.randn(700) * scaling.temperature
    expected = torch.autograd.grad(plain.log_prob(targets), inputs, outer)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, outer), expected, atol=1e-3, rtol=1e-4)


def test_the_sets_of_a_long_constrained_reply_take_a_few_bytes_a_token():
    tokenizer = tiny.tokenizer(adds_bos=False)
    grammars = Grammars(tokenizer, vocabulary=150_000)
    request = Request([], 1, 1000, 1.0, STOPS, 0, grammar='start: %json {"type": "string"}')
    matcher, sets = grammars.start(grammars.prepare(request)), []
    for token in tokenizer.encode(f'"{"word " * 200}"'):
        sets.append(matcher.allowed)
        matcher.take(token)
    assert len(pickle.dumps(sets)) < 4 * len(sets)
