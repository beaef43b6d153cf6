"""No rank holds the whole model while it loads or exports, and neither does `grpo export`."""

from benchmarks import shard_memory

DEEP = shard_memory.DENSE | {"vocab_size": 260, "hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 32}


def test_no_process_has_room_for_a_whole_copy_beside_its_share(tmp_path):
    by_rank, alone = shard_memory.measure(tmp_path, DEEP | {"num_attention_heads": 4}, size=2)
    start, *exports = (
        tmp_path / "measured" / name / "model.safetensors" for name in ("start", "by the ranks", "alone")
    )
    whole = start.stat().st_size  # in bfloat16, so no copy is smaller
    for found in by_rank:
        assert 0.8 * found["share"] < found["loading"] < found["share"] + whole / 2
        assert found["exporting"] < found["share"] + whole / 2
    assert alone < whole / 2
    assert [export.read_bytes() == start.read_bytes() for export in exports] == [True, True]
