"""Batched reading of checkpoints, against safetensors and against checksums of older releases."""

import gc
import hashlib
import logging
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from baton.errors import SetupError
from baton.models.layout import Layout
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA, spec_of
from engine.distributed.groups import ParallelGroups
from engine.kernels.cpu.backend import CpuKernels
from engine.models.loader import checksums, experts, reader
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.weights import WHOLE, Part, Region
from engine.runner.model_runner import ModelRunner
from tests.support.models import MetaWeights

CPU = torch.device("cpu")
CONFIGS = {
    "int4": TINY_KIMI,
    "separate": TINY_KIMI | {"quantization_config": None},
    "stacked": TINY_LLAMA
    | {"model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 2},
}
# Computed by the loader of commit 42e24c7. Other values would orphan every disk tier.
RELEASED = {
    "int4": 1957151453346817856,
    "separate": 2073083529348650456,
    "stacked": 14171493065084418485,
}


def bits(name, shape, dtype):
    """Depends on no library's random numbers."""
    size = torch.Size(shape).numel() * dtype.itemsize
    data = bytearray(hashlib.shake_128(name.encode()).digest(size))
    return torch.frombuffer(data, dtype=dtype).view(shape)


def same(ours, theirs):
    """Compares bits, since some of the values are NaN."""
    ours_bytes, their_bytes = (t.flatten().clone().view(torch.uint8) for t in (ours, theirs))
    return ours.shape == theirs.shape and torch.equal(ours_bytes, their_bytes)


def write_model(folder, config):
    class Recording(MetaWeights):
        def read(self, parts, shape, device, *, words):
            dtype = torch.int32 if words else torch.bfloat16
            tensors.update({name: bits(name, shape, dtype) for name, _ in parts})
            rest = shape if parts[0].region.matrix is None else shape[1:]
            return torch.zeros(rest, dtype=dtype)[parts[0].region.slices].expand(
                len(parts), *[-1] * len(rest)
            )

        def expect(self, name, values):
            tensors[name] = torch.tensor(values, dtype=torch.int32)

    tensors = {}
    ModelRunner(spec_of(config), CpuKernels(1), source=Recording())
    save_file(tensors, folder / "model.safetensors")


def load(folder, config, layout, rank=0):
    groups = ParallelGroups(layout, rank)
    return ModelRunner(spec_of(config), CpuKernels(1), groups=groups, source=Checkpoint(folder))


@pytest.fixture(params=["cpu", "gpu"])
def either_path(request, monkeypatch):
    """With "gpu", CPU tensors take the GPU's path: through the staging buffer and torch's sums."""
    monkeypatch.setattr(reader, "_PIECE_BYTES", 1000)
    if request.param == "gpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr(reader, "_STAGING_BYTES", 50_000)
        monkeypatch.setattr(checksums, "_GPU_VALUES", 5000)


@pytest.mark.parametrize("kind", CONFIGS)
def test_checksums_add_up_to_the_released_value_in_every_layout(kind, tmp_path, either_path):
    write_model(tmp_path, CONFIGS[kind])
    for layout in (Layout(), Layout(tp=4), Layout(tp=2, dp=2, ep=2)):
        found = {}
        for rank in range(layout.ranks):
            found |= load(tmp_path, CONFIGS[kind], layout, rank).weight_checksums
        assert sum(found.values()) % 2**64 == RELEASED[kind]


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_size_of_a_batch_does_not_change_the_packed_experts(kind, tmp_path, monkeypatch):
    def stacks(batch_bytes):
        monkeypatch.setattr(experts, "_CPU_BATCH_BYTES", batch_bytes)
        layer = load(tmp_path, CONFIGS[kind], Layout(tp=2), 1)._model.layers[1].mlp
        return [t for m in layer.experts[:2] for t in (m.data, m.scales) if t is not None]

    write_model(tmp_path, CONFIGS[kind])
    whole = stacks(1 << 30)
    for batch_bytes in (1, 10_000, 40_000, 80_000):
        assert all(same(*pair) for pair in zip(stacks(batch_bytes), whole, strict=True))


@pytest.mark.parametrize(
    ("shape", "region"),
    [
        ((700,), Region(range(3, 650))),
        ((1500, 200), WHOLE),  # large enough for several threads
        ((1500, 200), Region(range(5, 1400), range(8, 190))),
        ((9, 700), Region(columns=range(1, 600))),  # a row is longer than a piece
        ((9, 700), Region(range(4, 5), range(699, 700))),
        ((9, 700), Region(range(4, 4))),
        ((9, 700), Region(columns=range(700, 700))),
        ((3, 40, 30), Region(range(2, 39), range(7, 9), matrix=2)),
        ((6, 3, 5, 5), WHOLE),
    ],
)
def test_a_read_returns_the_regions_in_order(shape, region, tmp_path, either_path):
    tensors = {name: bits(name, shape, torch.float16) for name in "abc"}
    save_file(tensors, tmp_path / "model.safetensors")
    found = Checkpoint(tmp_path).read([Part(n, region) for n in "cab"], shape, CPU, words=None)
    index = region.slices if region.matrix is None else (region.matrix, *region.slices)
    assert same(found, torch.stack([tensors[name][index] for name in "cab"]))


def test_tensors_of_one_batch_may_differ_in_type(tmp_path):
    tensors = {"a": torch.rand(4, 6).half(), "b": torch.rand(4, 6).bfloat16()}
    save_file(tensors, tmp_path / "model.safetensors")
    found = Checkpoint(tmp_path).read([Part(n, WHOLE) for n in "ab"], (4, 6), CPU, words=None)
    assert found.tolist() == [tensor.tolist() for tensor in tensors.values()]


def test_a_file_that_shrinks_during_the_load_is_named(tmp_path, either_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.zeros(1000, 1000)}, path)
    checkpoint = Checkpoint(tmp_path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(SetupError, match=f"{path} is damaged or cut short"):
        checkpoint.read([Part("a", WHOLE)], (1000, 1000), CPU, words=None)


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_same_region_of_the_next_layer_is_read_ahead_if_cold(is_cached, tmp_path, monkeypatch):
    names = [f"model.layers.{layer}.experts.{index}" for layer in (9, 10) for index in (0, 1)]
    tensors = {name: bits(name, (8, 6), torch.float32) for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    ahead, sendfile = [], os.sendfile

    def record(sink, file, offset, count):
        ahead.append(os.pread(file, sendfile(sink, file, offset, count), offset))

    monkeypatch.setattr(os, "sendfile", record)
    monkeypatch.setattr(reader.Reader, "is_cached", lambda self, extent: is_cached)
    checkpoint = Checkpoint(tmp_path)
    for name in names[1::2]:
        checkpoint.read([Part(name, Region(range(2, 5)))], (8, 6), CPU, words=None)
    checkpoint._reader._ahead.shutdown()
    assert ahead == ([] if is_cached else [tensors[names[3]][2:5].numpy().tobytes()])


def test_a_loaded_model_keeps_no_file_of_the_checkpoint_open(tmp_path, monkeypatch):
    def open_files():
        return [fd for fd in Path("/proc/self/fd").iterdir() if tmp_path in fd.resolve().parents]

    monkeypatch.setattr(reader.Reader, "is_cached", lambda self, extent: True)
    write_model(tmp_path, TINY_KIMI)
    source = Checkpoint(tmp_path)
    runner = ModelRunner(spec_of(TINY_KIMI), CpuKernels(1), source=source)
    assert open_files()
    del source
    gc.collect()
    assert runner.weight_checksums
    assert not open_files()


def test_the_log_gives_the_bytes_that_the_rank_read(tmp_path, caplog):
    save_file({"a": torch.zeros(5000, 1000)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    checkpoint.read([Part("a", Region(columns=range(500)))], (5000, 1000), CPU, words=None)
    with caplog.at_level(logging.INFO, "engine"):
        checkpoint.log_speed(3)
    assert "Rank 3 loaded 0.01 GB of weights in " in caplog.text
