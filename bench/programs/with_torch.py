"""PyTorch with its default allocators."""

import torch
from protocol import run_named, time_warm


def torch_weights() -> None:
    """Moves a transformer of 151 million parameters (576 MiB) to the GPU and back."""
    layer = torch.nn.TransformerEncoderLayer(1024, nhead=16, dim_feedforward=4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=12)

    def there_and_back() -> None:
        model.cuda()
        model.cpu()
        torch.cuda.synchronize()

    time_warm("torch_weights", there_and_back, repetitions=3)


def torch_training() -> None:
    """Trains for 50 steps on batches of 4 to 16 MiB, which it pins as a DataLoader does."""
    torch.manual_seed(0)
    samples = torch.randn(4096, 1024)
    batches = [samples[:rows] for rows in torch.randint(1024, 4097, (50,)).tolist()]
    model = torch.nn.Sequential(
        torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 16)
    ).cuda()

    def epoch() -> None:
        for batch in batches:
            inputs = batch.pin_memory().to("cuda", non_blocking=True)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :16])
            model.zero_grad()
            loss.backward()
            # An optimiser would import the compiler, which takes longer than all of this.
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
        torch.cuda.synchronize()

    time_warm("torch_training", epoch, repetitions=5)


run_named(torch_weights, torch_training)
