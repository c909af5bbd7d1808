"""Ray Train with two workers, whose spans continue the driver's trace.

OTEL_GPU_TRACE_DIR=traces python examples/ray_training.py
otel-gpu report traces
"""

import ray.train.torch
import torch
from ray.train import RunConfig, ScalingConfig

import otel_gpu


def train_loop(config: dict[str, int]) -> None:
    device = ray.train.torch.get_device()
    model = ray.train.torch.prepare_model(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    otel_gpu.instrument(model, optimizer)
    for _ in range(config["steps"]):
        with otel_gpu.step():
            x = torch.randn(32, 16, device=device)
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            otel_gpu.record_scalars({"loss": loss})


def main(storage_path: str | None = None) -> None:
    otel_gpu.configure(service_name="ray-training")
    with otel_gpu.span("fit", device="cpu"):
        ray.train.torch.TorchTrainer(
            otel_gpu.worker(train_loop),
            train_loop_config={"steps": 5},
            scaling_config=ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() >= 2),
            run_config=RunConfig(storage_path=storage_path),
        ).fit()


if __name__ == "__main__":
    main()
