"""Trains on a DataLoader that pins its batches, and prints the losses exactly."""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(1024, 16).cuda()
loader = torch.utils.data.DataLoader(
    torch.randn(4096, 1024), batch_size=256, num_workers=2, pin_memory=True
)
losses = []
for batch in loader:
    inputs = batch.cuda(non_blocking=True).clamp(-3, 3)
    losses.append(torch.nn.functional.mse_loss(model(inputs), inputs[:, :16]))
    model.zero_grad()
    losses[-1].backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
print(*(loss.item().hex() for loss in losses))
