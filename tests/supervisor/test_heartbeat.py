from grpo.supervisor import Heartbeat


def silences(*looks):
    """Takes the time of each look, and whether it found a sign of life."""
    times = iter([0, *(time for time, _ in looks)])
    heartbeat = Heartbeat(longest_gap=2, clock=lambda: next(times))
    for _, heard in looks:
        heartbeat.note(heard=heard)
        yield heartbeat.silent_seconds


def test_silence_adds_up_until_a_sign_of_life():
    assert list(silences((1, False), (2.5, False), (3, True), (4, False))) == [1, 2.5, 0, 1]


def test_the_time_in_which_the_listener_was_suspended_is_no_silence():
    assert list(silences((1, True), (3600, False), (3601, False))) == [0, 2, 3]
