"""The learner's gradient, against the naive reference."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grpo.config import LearnerConfig, LoraConfig
from grpo.config.learner import lr_factor
from grpo.learner import logprobs
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Abandoned, Learner
from grpo.learner.passes import TokenLosses
from grpo.learner.policy import LearnerSettings
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.model.source import Source
from grpo.types import Completion, Episode, TrainingSample
from tests.support import families, naive, tiny

TEMPERATURE = 0.7
DENSE = {"first_k_dense_replace": 2}  # in bfloat16, rounding sends some tokens to other experts


class Trained(PolicyTrainer):
    """A trainer through which a test also reaches its learner."""

    def __getattr__(self, name):
        return getattr(self.learner, name)


def make_learner(folder, dtype=torch.float32, device="cpu", lora=None, ranks=None, context=64, vision=None, **settings):
    lora = None if lora is None else LoraConfig(**lora)
    settings = LearnerSettings(LearnerConfig(**settings), context, 512, TEMPERATURE, lora)
    source = Source.open(str(folder), vision=vision)
    return Trained(Learner(source, settings, torch.device(device), dtype, ranks or Ranks()))


def sample(prompt, tokens, logprobs, advantage, mask=None, policy_version=-1):
    mask = [False] * len(prompt) + (mask or [True] * len(tokens))
    arrays = {"logprobs": [0.0] * len(prompt) + logprobs, "advantages": [float(advantage * own) for own in mask]}
    return TrainingSample(prompt + tokens, mask, arrays, policy_version)


def make_groups(model, noise=0.3):
    """Uneven lengths, a lone token, masked tokens, an advantage of 0, and ratios on both sides of the clip."""
    chance, groups = random.Random(0), []
    for prompt_length, lengths in [(9, [12, 1, 5, 30]), (1, [3, 3]), (20, [2, 17])]:
        prompt, samples = [chance.randrange(tiny.VOCABULARY) for _ in range(prompt_length)], []
        for length in lengths:
            tokens = [chance.randrange(tiny.VOCABULARY) for _ in range(length - 1)] + [tiny.EOS]
            sampled = [p + chance.gauss(0, noise) for p in naive.logprobs(model, prompt, tokens, TEMPERATURE).tolist()]
            mask = [not 4 <= index < 7 or index == length - 1 for index in range(length)]
            samples.append(sample(prompt, tokens, sampled, chance.gauss(0, 1) * (length != 5), mask))
        groups.append(samples)
    return groups


def weights_of(learner):
    return dict(learner.policy.weights)


def assert_same_gradient(learner, model, tolerance=2e-5):
    found = {name: weight.gradient for name, weight in learner.policy.trained.items() if weight.gradient is not None}
    expected = naive.gradients(model)
    assert list(found) == list(expected)
    ours, theirs = (torch.cat([part.flatten().cpu() for part in named.values()]) for named in (found, expected))
    assert theirs.norm() > 0.01
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("micro_batch_tokens", [1, 25, 60, 4096])
@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_gradient_is_the_naive_one_whatever_the_micro_batches(tiny_model, micro_batch_tokens, activation_checkpointing):
    model = naive.load(tiny_model)
    groups = make_groups(model)
    learner = make_learner(
        tiny_model, micro_batch_tokens=micro_batch_tokens, activation_checkpointing=activation_checkpointing
    )
    metrics = learner.backward(groups)
    (loss := naive.dapo_loss(model, groups, TEMPERATURE)).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert 0.05 < metrics["clip_share"] < 0.5
    assert_same_gradient(learner, model)


@pytest.mark.parametrize(
    ("kind", "changes", "why_plain"),
    [
        ("llama", {"tie_word_embeddings": False, "attention_dropout": 0.5}, None),
        ("qwen3", {"num_attention_heads": 4, "num_key_value_heads": 2}, None),
        ("gemma", {}, None),
        ("mistral", {"sliding_window": 64}, None),
        ("cohere", {"logit_scale": 0.25}, None),
        ("phi", {"tie_word_embeddings": False}, None),
        ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, None),
        ("llama", {"sliding_window": 8}, "do not pass on the sliding window"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, None),
        ("bloom", {}, "of its own kind"),
    ],
)
@pytest.mark.parametrize("micro_batch_tokens", [60, 4096])
def test_gradient_of_other_architectures(tmp_path, caplog, kind, changes, why_plain, micro_batch_tokens):
    caplog.set_level("INFO")
    model = naive.load(tiny.save(tmp_path, kind, **changes))
    groups = make_groups(model)
    learner = make_learner(tmp_path, micro_batch_tokens=micro_batch_tokens)
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)
    assert why_plain in caplog.text if why_plain else "which is slower" not in caplog.text
    assert "full logits" not in caplog.text


@pytest.mark.parametrize("name", families.FAMILIES)
def test_gradient_of_each_family(tmp_path, caplog, name):
    caplog.set_level("INFO")
    model = naive.load(families.save(tmp_path, name))
    groups, learner = make_groups(model), make_learner(tmp_path, micro_batch_tokens=60, activation_checkpointing=True)
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, 1e-4)
    assert ("which is slower" not in caplog.text) == families.FAMILIES[name].is_packed
    assert "full logits" not in caplog.text


def test_samples_of_one_group_may_share_all_of_their_prompt_or_a_part_or_nothing(tiny_model):
    model, learner = naive.load(tiny_model), make_learner(tiny_model)
    prompts, tokens = ([5, 6, 7], [5, 6, 8, 9], [5, 6], [4, 6, 7], [5]), [20, 21]
    logprobs = [naive.logprobs(model, prompt, tokens, TEMPERATURE).tolist() for prompt in prompts]
    groups = [[sample(prompt, tokens, logprobs[n], advantage=n - 2.5) for n, prompt in enumerate(prompts)]]
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)


def test_activation_checkpointing_leaves_dropout_off(tmp_path):
    model = naive.load(tiny.save(tmp_path, "opt", word_embed_proj_dim=64, ffn_dim=96, dropout=0.5))
    groups, learner = make_groups(model), make_learner(tmp_path, activation_checkpointing=True)
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)


def test_an_unknown_output_layer_is_noticed_and_still_right(tmp_path, caplog):
    caplog.set_level("INFO")
    model = naive.load(tiny.save(tmp_path, "opt", word_embed_proj_dim=64, ffn_dim=96, logit_scale=3.0))
    groups, learner = make_groups(model), make_learner(tmp_path)  # OPT ignores the logit_scale that it is given
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert "full logits" in caplog.text
    assert_same_gradient(learner, model)


def test_compiling_leaves_the_gradient_as_it_is(tiny_model):
    """Both passes are traced. The graphs then run as they are, since torch would take minutes to make C++ of them."""
    model = naive.load(tiny_model)
    groups, learner = make_groups(model), make_learner(tiny_model, compile=True, micro_batch_tokens=60)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_no_micro_batch_reads_a_value_back_from_the_device(tiny_model):
    groups, learner = make_groups(naive.load(tiny_model)), make_learner(tiny_model, micro_batch_tokens=25, kl_coef=0.1)
    with torch.profiler.profile() as profile:
        learner.backward(groups)
    operations = {event.name for event in profile.events()}
    assert "aten::mm" in operations
    assert not operations & {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"}


def test_the_flop_count_is_torchs_own(tiny_model):
    model, prompt, tokens = naive.load(tiny_model), [5], list(range(10, 70))
    metrics = make_learner(tiny_model).backward([[sample(prompt, tokens, [0.0] * 60, advantage=1)]])
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([prompt + tokens[:-1]])).logits.sum().backward()
    by_operation = counter.get_flop_counts()["Global"]
    # Plain attention also computes the half of the pairs that its mask discards.
    expected = by_operation[torch.ops.aten.mm] + by_operation[torch.ops.aten.bmm] / 2
    assert metrics["flops"] == pytest.approx(expected, rel=0.01)


def test_kl_term_is_against_the_starting_model(tiny_model):
    model, reference = naive.load(tiny_model), naive.load(tiny_model).requires_grad_(False)
    learner = make_learner(tiny_model, kl_coef=0.5, lr=0.003)
    learner.backward(make_groups(model))
    learner.update()
    model.load_state_dict(weights_of(learner))
    metrics = learner.backward(groups := make_groups(model))
    naive.dapo_loss(model, groups, TEMPERATURE, reference, kl_coef=0.5).backward()
    assert metrics["kl"] > 0.01
    assert_same_gradient(learner, model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("mistral", {}), ("gemma2", {}), ("deepseek_v3", DENSE)])
def test_gradient_in_each_compute_type(tmp_path, caplog, device, dtype, tolerance, name, changes):
    """On a GPU these take the flash kernel: plain, with a window, not at all, and with MLA's narrow values."""
    caplog.set_level("INFO")
    model = naive.load(families.save(tmp_path, name, **changes))
    groups, learner = make_groups(model, noise=0), make_learner(tmp_path, dtype, device, micro_batch_tokens=60)
    learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, tolerance)
    assert "which is slower" not in caplog.text


@pytest.mark.parametrize("scaling", [logprobs.Scaling(1, None, 1), logprobs.Scaling(0.5, 1.5, 0.7)])
def test_chunked_logprobs_equal_a_plain_softmax(scaling):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 5000), torch.randn(700, 8, requires_grad=True)  # four chunks, the last short
    targets, outer = torch.randint(5000, (700,)), torch.randn(700)
    targets[:2] = torch.tensor([0, 4999])
    ours, entropy = logprobs.chunked_logprobs(hidden, head, targets, scaling)
    logits = head(hidden) * scaling.scale
    logits = scaling.cap * torch.tanh(logits / scaling.cap) if scaling.cap else logits
    plain = torch.distributions.Categorical(logits=logits / scaling.temperature)
    torch.testing.assert_close((ours, entropy), (plain.log_prob(targets), plain.entropy()), atol=1e-4, rtol=1e-5)
    inputs = hidden, head.weight, head.bias
    expected = torch.autograd.grad(plain.log_prob(targets), inputs, outer)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, outer), expected, atol=1e-5, rtol=1e-4)


def test_steps_equal_plain_adamw_with_clipping(tiny_model):
    model = naive.load(tiny_model)
    learner = make_learner(tiny_model, lr=1e-3, max_grad_norm=0.5, weight_decay=0.1, warmup_steps=2)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, foreach=False)
    groups = make_groups(model)
    for lr in (5e-4, 1e-3, 1e-3):
        metrics = learner.backward(groups)
        assert learner.update()["lr"] == lr
        naive.dapo_loss(model, groups, TEMPERATURE).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert 0.5 < metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(learner), model.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_on_the_host_takes_the_same_step_and_shares_checkpoints(tiny_model, tmp_path, device, dtype):
    settings, groups = {"lr": 1e-3, "max_grad_norm": 0.5, "weight_decay": 0.1}, make_groups(naive.load(tiny_model))
    plain, offloaded, resumed = (
        make_learner(tiny_model, dtype, device, offload_optimizer=offload, **settings)
        for offload in (False, True, True)
    )

    def step(learner):
        learner.backward(groups)
        learner.update()
        return torch.cat([weight.master.detach().flatten().cpu() for weight in learner.policy.trained.values()])

    start = torch.nn.utils.parameters_to_vector(naive.load(tiny_model).parameters())
    first = step(plain)
    assert (step(offloaded) - first).norm() < 0.02 * (first - start).norm()
    plain.save(tmp_path)
    resumed.go_back(tmp_path, 1, 1e-3)
    second = step(plain)
    assert (step(resumed) - second).norm() < 0.02 * (second - first).norm()
    for weight in resumed.policy.trained.values():
        assert (weight.master.device.type, weight.live.device.type) == ("cpu", device)
        assert weight.master.data_ptr() != weight.live.data_ptr()
        assert torch.equal(weight.live.cpu(), weight.master.to(dtype))


def test_a_small_learning_rate_is_not_rounded_away(tiny_model):
    learner, start = make_learner(tiny_model, torch.bfloat16, lr=1e-6), naive.load(tiny_model)
    learner.backward(make_groups(start))
    learner.update()
    moved = (learner.policy.trained["model.norm.weight"].master - start.model.norm.weight).abs()
    assert moved.median().item() == pytest.approx(1e-6, rel=0.1)
    assert learner.policy.root.model.dtype == torch.bfloat16
    assert learner.policy.root.model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_pad_id_that_is_also_eos_is_trained(tiny_model):
    model, learner = naive.load(tiny_model), make_learner(tiny_model, lr=1e-3)
    assert model.config.pad_token_id == tiny.EOS
    before = naive.logprobs(model, [5, 6], [tiny.EOS], TEMPERATURE).item()
    learner.backward([[sample([5, 6], [tiny.EOS], [before], advantage=1)]])
    learner.update()
    model.load_state_dict(weights_of(learner))
    assert naive.logprobs(model, [5, 6], [tiny.EOS], TEMPERATURE) > before + 0.1


@pytest.mark.parametrize(("advantage", "dual_clip", "finite"), [(1, None, True), (-1, 3.0, True), (-1, None, False)])
def test_an_overflowing_ratio_is_clipped_or_skipped(tiny_model, advantage, dual_clip, finite):
    groups, learner = make_groups(naive.load(tiny_model)), make_learner(tiny_model, dual_clip=dual_clip)
    groups[0][0].arrays["logprobs"][9], groups[0][0].arrays["advantages"][9] = -500.0, advantage
    if finite:
        assert learner.backward(groups)["grad_norm"] < 100
    else:
        before = {name: tensor.clone() for name, tensor in weights_of(learner).items()}
        learner.backward(groups)
        assert (metrics := learner.update())["skipped"] is True
        assert "grad_norm" not in metrics
        torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)


def by_a_new_signal(batch, logprobs):
    """Each token has two numbers under a name that the product has never heard of."""
    return TokenLosses(-logprobs * batch.arrays["new"][:, 0] * batch.arrays["new"][:, 1])


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_a_new_array_goes_from_a_completion_to_the_loss(tiny_model, micro_batch_tokens):
    def turn(context, tokens, continues=False):
        return Completion(context, tokens, [0.0] * len(tokens), "stop", 0, continues, {"new": [[t, 2] for t in tokens]})

    episodes = [Episode([turn([5, 6], [7, 8]), turn([9], [10], continues=True)]), Episode([turn([5, 6], [11])])]
    samples = [sample for episode in episodes for sample in episode.training_samples()]
    learner, model = make_learner(tiny_model, micro_batch_tokens=micro_batch_tokens), naive.load(tiny_model)
    learner.forward_backward([samples], by_a_new_signal, divisor=1)
    turns = [([5, 6], [7, 8]), ([5, 6, 7, 8, 9], [10]), ([5, 6], [11])]
    sum(-(naive.logprobs(model, *one, TEMPERATURE) * 2 * torch.tensor(one[1])).sum() for one in turns).backward()
    assert_same_gradient(learner, model)


def test_an_abandoned_step_ends_early(tiny_model):
    learner = make_learner(tiny_model)
    learner.abandon()
    with pytest.raises(Abandoned):
        learner.backward(make_groups(naive.load(tiny_model)))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, expected):
    assert [lr_factor(step, 6, 2, schedule) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_a_forecast_may_time_more_steps_than_a_run_of_warm_up_alone_has():
    assert lr_factor(3, steps=2, warmup_steps=2, schedule="constant") == 1
