"""The pipeline of a weight sync: what it sends, what overlaps, and how often it waits for the device."""

import asyncio
import contextlib
import logging
import shutil
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.generator.vllm import gathering
from grpo.generator.vllm.files import WeightFiles
from grpo.generator.vllm.gathering import Gatherer
from grpo.generator.vllm.plugin.grpo_experts import loading_stacks
from grpo.generator.vllm.plugin.grpo_wire import Checksum, Group, Rendezvous, merging
from grpo.generator.vllm.sent import as_sent
from grpo.model.weights import WeightStream
from grpo.supervisor import Thread
from tests.support import families, naive, tiny

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
WITH_EXPERTS = [name for name, family in families.FAMILIES.items() if "MoE" in family.kind]


@contextlib.asynccontextmanager
async def new_gatherer(device="cpu"):
    async with Thread("gathering") as thread:
        yield Gatherer(thread, torch.empty(0, device=device).device)


@contextlib.asynccontextmanager
async def weight_files(on_disk, in_memory=None, device="cpu"):
    async with new_gatherer(device) as gatherer:
        yield WeightFiles(None, None, gatherer, in_memory, on_disk)


@contextlib.asynccontextmanager
async def two_ends():
    sender = Group.host("127.0.0.1", 2, False, CPU)
    receiver = Group(Rendezvous(**vars(sender.rendezvous) | {"rank": 1}), CPU)
    with contextlib.closing(sender), contextlib.closing(receiver):
        await asyncio.gather(asyncio.to_thread(sender.join), asyncio.to_thread(receiver.join))
        yield sender, receiver


def send(gatherer, group, tensors):
    checksum = Checksum()
    with gatherer.buckets(tensors, checksum, group.device) as buckets:
        group.send(buckets)
    return str(checksum)


def unstacked(tensors):
    """As a model gets them that has no layer which takes a stack."""
    return dict(loading_stacks(torch.nn.Module(), tensors))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_go_stacked_and_uncopied_and_split_into_the_saved_tensors(tmp_path, name):
    model = naive.load(families.save(tmp_path, name))
    sent = dict(as_sent(WeightStream.of(model)))
    assert not [key for key in sent if ".experts.0." in key]
    own = {parameter.data_ptr() for parameter in model.parameters()}
    assert all(tensor.data_ptr() in own for key, tensor in sent.items() if "*" in key)
    torch.testing.assert_close(unstacked(sent.items()), load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_a_model_whose_files_have_stacks_is_sent_as_one_whose_files_do_not(tmp_path, name):
    model = families.model(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    sent = dict(as_sent(WeightStream.of(naive.load(tmp_path))))
    assert any("*" in key for key in sent)
    torch.testing.assert_close(sent, dict(as_sent(WeightStream.of(model))), rtol=0, atol=0)


def test_an_adapter_of_stacked_experts_is_merged_into_each():
    weight, up, down = torch.randn(3, 8, 6), torch.randn(3, 8, 2), torch.randn(3, 2, 6)
    sent = {"w:up": up, "w:down": down, "w:scale": torch.tensor(0.5), "w": weight}
    expected = torch.stack([weight[expert] + 0.5 * up[expert] @ down[expert] for expert in range(3)])
    torch.testing.assert_close(dict(merging(sent.items(), CPU)), {"w": expected})


async def test_gathering_and_sending_run_ahead_of_loading_but_only_so_far(monkeypatch):
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 1)
    read = [threading.Event() for _ in range(12)]

    def tensors():
        for number, was_read in enumerate(read):
            was_read.set()
            yield str(number), torch.full((4,), number)

    def load(receiver):
        loaded = []
        for _, tensor in receiver.receive():
            # Bucket 0 is held here, 1 has arrived, 2 waits to travel, and 3 is packed, which tensor 4 showed was full.
            furthest = min(len(loaded) + 4, len(read) - 1)
            assert read[furthest].wait(60)
            assert not any(later.is_set() for later in read[furthest + 1 :])
            loaded.append(tensor[0].item())
        return loaded

    async with new_gatherer() as gatherer, two_ends() as (sender, receiver):
        sending = asyncio.to_thread(send, gatherer, sender, tensors())
        _, loaded = await asyncio.gather(sending, asyncio.to_thread(load, receiver))
    assert loaded == list(range(12))


async def test_buckets_that_were_sent_are_freed(monkeypatch):
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 1)
    buffers = []
    async with new_gatherer() as gatherer:
        with gatherer.buckets(((str(n), torch.ones(4)) for n in range(6)), Checksum(), CPU) as buckets:
            for bucket in buckets:
                buffers.append(weakref.ref(bucket.data))
                assert not any(earlier() is not None for earlier in buffers[:-2])
    assert len(buffers) == 6


async def test_an_error_in_gathering_reaches_the_sender_and_the_next_sync_starts_anew():
    def failing():
        yield "first", torch.ones(2)
        raise torch.OutOfMemoryError

    async with new_gatherer() as gatherer:
        with pytest.raises(torch.OutOfMemoryError), gatherer.buckets(failing(), Checksum(), CPU) as buckets:
            list(buckets)
        with gatherer.buckets([("second", torch.ones(2))], Checksum(), CPU) as buckets:
            assert [name for bucket in buckets for name, _ in bucket.tensors()] == ["second"]
    with pytest.raises(RuntimeError, match="has ended"), gatherer.buckets([], Checksum(), CPU) as buckets:
        list(buckets)


def test_packing_and_summing_read_no_value():
    """A tensor on the meta device has none, so reading one would raise."""
    tensors = [(name, tensor.to("meta")) for name, tensor in as_sent(WeightStream.of(families.model("qwen3_moe")))]
    checksum = Checksum()
    meta = torch.device("meta")
    bucket = Gatherer(None, meta)._pack(tensors, checksum, meta)
    assert [name for name, _ in bucket.tensors()] == checksum.names == [name for name, _ in tensors]


class CountedWaits(TorchDispatchMode):
    """Counts the operations that bring a value from a GPU to the host, each of which waits for the GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        from_a_gpu = any(torch.is_tensor(argument) and argument.is_cuda for argument in args)
        self.count += from_a_gpu and not (torch.is_tensor(result) and result.is_cuda)
        return result


@pytest.mark.cuda
def test_a_bucket_leaves_the_gpu_in_one_copy():
    tensors = list(as_sent(WeightStream.of(families.model("qwen3_moe").cuda())))
    with CountedWaits() as waits:
        Gatherer(None, torch.device("cuda", 0))._pack(tensors, Checksum(), CPU)
    assert waits.count == 1


@pytest.mark.cuda
@pytest.mark.parametrize("destination", ["cpu", "cuda"])
async def test_buckets_have_the_update_that_the_gpu_was_still_computing(monkeypatch, destination):
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 8 << 20)
    weights = {str(number): torch.zeros(1 << 20, device="cuda") for number in range(9)}
    async with new_gatherer("cuda") as gatherer:
        for version in range(1, 4):
            torch.cuda._sleep(10**9)
            for weight in weights.values():
                weight.add_(1)
            sent, received = Checksum(), Checksum()
            with gatherer.buckets(weights.items(), sent, torch.device(destination)) as buckets:
                arrived = [pair for bucket in buckets for pair in received.passing(bucket.tensors())]
            assert [tensor.unique().tolist() for _, tensor in arrived] == [[version]] * 9
            assert str(sent) == str(received)


@pytest.mark.parametrize("device", DEVICES)
async def test_files_hold_the_weights_and_their_checksum(tmp_path, monkeypatch, device):
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 40_000)
    model = families.model("qwen3_moe")
    expected = dict(WeightStream.of(model).as_saved())
    async with weight_files(tmp_path, device=device) as files:
        folder, checksum = files._write(WeightStream.of(model.to(device)), "first")
    assert len(list(folder.iterdir())) > 3
    found = Checksum()
    written = found.passing(pair for file in folder.iterdir() for pair in load_file(file).items())
    torch.testing.assert_close(unstacked(written), expected, rtol=0, atol=0)
    assert str(found) == checksum


@pytest.mark.parametrize(("free", "place"), [(10**9, "memory"), (10**5, "disk")])
async def test_files_that_do_not_fit_shared_memory_go_to_the_run_folder_with_a_warning(
    tmp_path, monkeypatch, caplog, free, place
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    for name in ("memory", "disk"):
        (tmp_path / name).mkdir()
    async with weight_files(tmp_path / "disk", tmp_path / "memory") as files:
        folders = [files._write(WeightStream.of(tiny.model()), name)[0] for name in ("first", "second")]
    assert {folder.parent.name for folder in folders} == {place}
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert ["run.dir" in warning and "--shm-size" in warning for warning in warnings] == [True] * (place == "disk")
