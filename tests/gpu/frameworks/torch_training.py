"""Trains a small network on batches of changing size, and prints its losses exactly."""

import torch

assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 16)
).cuda()

for step in range(20):
    inputs = torch.randn(64 + 150 * step, 256).cuda()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :16])
    model.zero_grad()
    loss.backward()
    # An optimiser would import the compiler, which takes longer than all of this.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
    print(step, loss.item().hex())
    if step == 10:
        torch.cuda.empty_cache()
