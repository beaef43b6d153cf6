from grpo.types import Completion, Episode, Fate, Group, Prompt, PromptRef, TrainingSample


def completion(context, sampled, continues=False):
    return Completion(context, sampled, [-token / 10 for token in sampled], "stop", 0, continues)


def test_turns_that_continue_each_other_are_one_sample_and_a_rewritten_context_begins_another():
    turns = [completion([1, 2], [3]), completion([4], [5, 6], continues=True), completion([1, 2, 9], [7])]
    assert Episode(turns, advantage=2).training_samples() == [
        TrainingSample(
            [1, 2, 3, 4, 5, 6],
            [False, False, True, False, True, True],
            {"logprobs": [0, 0, -0.3, 0, -0.5, -0.6], "advantages": [0, 0, 2, 0, 2, 2]},
            0,
            4,
        ),
        TrainingSample(
            [1, 2, 9, 7], [False, False, False, True], {"logprobs": [0, 0, 0, -0.7], "advantages": [0, 0, 0, 2]}, 0, 4
        ),
    ]


def test_the_learner_gets_no_sample_of_an_episode_that_was_dropped():
    episodes = [Episode([completion([1], [n])], fate=fate) for n, fate in enumerate([None, *Fate])]
    group = Group(0, PromptRef(0, 0), Prompt("", [1]), 0, episodes)
    assert [sample.token_ids for sample in group.training_samples()] == [[1, 0], [1, 1]]  # the second is TRAINED
