"""Replays a CUDA graph with temporaries, between other allocations, and prints its results."""

import torch


def compute(values: torch.Tensor) -> torch.Tensor:
    return (values * 3 + 1).cumsum(0) % 1009 + values.flip(0)


assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
inputs = torch.arange(1 << 20, device="cuda")
compute(inputs)
torch.cuda.synchronize()

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outputs = compute(inputs)

for replay in range(5):
    inputs += replay
    expected = compute(inputs)
    graph.replay()
    assert torch.equal(outputs, expected)
    print(replay, outputs.sum().item())
