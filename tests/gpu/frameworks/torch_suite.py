"""A project's own pytest suite, for the matrix to run. Its name keeps it out of ours."""

import torch


def test_allocator_is_stream_ordered():
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def test_sum_on_the_gpu():
    assert torch.arange(1000, device="cuda").sum().item() == 499500
