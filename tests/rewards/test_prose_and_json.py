"""The rewards that give a cold model its first signal pay for a right answer in any form, and never for a hedge."""

import json

import pytest

from grpo.rewards import json_fields, json_match, stated_answer

LABELS = ["AddToPlaylist", "PlayMusic", "card_arrival", "spam", "not spam", "C", "C++", 10, 1, -1, "A", "A-", "no"]
LABELS += [">50K", "<=50K", "किताब", "कुतुब", "Apple", "apple"]


@pytest.mark.parametrize(
    ("reply", "gold", "score"),
    [
        ("The intent is **PlayMusic**.", "PlayMusic", 1),
        ("They want to add to playlist.", "AddToPlaylist", 1),
        ("Card arrival", "card_arrival", 1),
        ("This is not AddToPlaylist but PlayMusic.", "PlayMusic", 1),
        ("<think>spam or PlayMusic?</think>PlayMusic", "PlayMusic", 1),
        ("It is not spam.", "not spam", 1),
        ("It is written in C++.", "C++", 1),
        ("Class 10.", 10, 1),
        ("It is playmusic", "PlayMusic", 1),
        ("The answer is C because it is a gas.", "C", 1),
        ("The score is -1.", -1, 1),
        ("No, never.", "no", 1),
        ("The score is -1.", 1, 0),
        ("The grade is A-.", "A", 0),
        ("It is >50K.", "<=50K", 0),
        ("यह किताब है", "कुतुब", 0),
        ("It is apple.", "Apple", 0),
        ("A tough one.", "A", 0),
        ("I have no idea.", "no", 0),
        ("I don't think it is spam.", "spam", 0),
        ("Class 10.", 1, 0),
        ("It is written in C++.", "C", 0),
        ("It is not spam.", "spam", 0),
        ("It isn't PlayMusic.", "PlayMusic", 0),
        ("PlayMusic or AddToPlaylist", "PlayMusic", 0),
        ("PlayMusic.\nAddToPlaylist.", "AddToPlaylist", 0),
        ("PlayMusical", "PlayMusic", 0),
        ("<think>PlayMusic", "PlayMusic", 0),
        ("", "PlayMusic", 0),
        ("PlayMusic", None, None),
    ],
)
def test_a_label_counts_if_it_alone_is_named(reply, gold, score):
    assert stated_answer([reply], [gold], labels=LABELS) == [score]


@pytest.mark.parametrize(
    ("reply", "gold", "score"),
    [
        ("The capital of France is Paris.", "Paris", 1),
        ("Paris, which lies on the Seine.", "Paris", 1),
        ('The correct spelling is "receive".', "receive", 1),
        ("It was Trinidad and Tobago.", "Trinidad and Tobago", 1),
        ("It is NYC.", ["New York", "NYC"], 1),
        ("東京", "東京", 1),
        ("So she has 1,200 left.", "1200", 1),
        ("Sure, Paris.", "Paris", 1),
        ("The answer is:\nParis", "Paris", 1),
        ("It's an iphone. They are made by Apple.", "iPhone", 1),
        ("Paris Lyon Nice", "Paris", 0),
        ("Paris. Lyon. Nice.", "Paris", 0),
        ("It is Lyon. Paris is wrong.", "Paris", 0),
        ("3 or 4", 4, 0),
        ("Paris or Lyon", "Paris", 0),
        ("Maybe Paris.", "Paris", 0),
        ("Lyon, Paris", "Paris", 0),
        ("Paris, Lyon", "Paris", 0),
        ("1. Lyon\n2. Paris", "Paris", 0),
        ("It is not Paris.", "Paris", 0),
        ("Parisian", "Paris", 0),
        ("Paris " + "word " * 50, "Paris", 0),
    ],
)
def test_a_value_counts_unless_it_is_hedged(reply, gold, score):
    assert stated_answer([reply], [gold]) == [score]


GOLD = {"name": "Ada", "born": 1815, "tags": ["a", "b"], "died": None}
RIGHT = '{"tags": ["a", "b"], "born": 1815.0, "name": "Ada"}'


@pytest.mark.parametrize("gold", [GOLD, json.dumps(GOLD)])
@pytest.mark.parametrize(
    ("reply", "whole", "by_field"),
    [
        (RIGHT, 1, 1),
        (f"<think>{{}}</think>\n{RIGHT}", 1, 1),
        (f"Here it is [1]:\n```json\n{RIGHT}\n```", 0, 1),
        ('{"name": "Ada", "born": "1815"}', 0, 2 * 1 / (2 + 4)),
        (RIGHT.replace("}", ', "guess": 1}'), 0, 2 * 4 / (5 + 4)),
        (f'{RIGHT} or {{"name": "Eve"}}', 0, 0),
        (RIGHT[:-1], 0, 0),
        ("{}", 0, 0),
        pytest.param("[" * 100_000, 0, 0, id="deep"),
        pytest.param('{"born": ' + "9" * 5000 + "}", 0, 0, id="long number"),
    ],
)
def test_json_counts_as_a_whole_or_by_its_fields(gold, reply, whole, by_field):
    assert json_match([reply], [gold]) == [whole]
    assert json_fields([reply], [gold]) == pytest.approx([by_field])


def test_true_is_not_1_and_a_row_without_json_gets_none():
    assert json_match(['{"a": true}', "{}"], [{"a": 1}, "none"]) == [0, None]
