"""Data-parallel training, with one trace per step across all ranks.

    OTEL_GPU_TRACE_DIR=traces torchrun --nproc-per-node 4 examples/ddp_training.py --slow-rank 2
    otel-gpu report traces

It uses NCCL if every rank has a GPU, and gloo on the CPU otherwise.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import otel_gpu

BATCH = 32


def build_model() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(inplace=True), nn.Linear(256, 1))


def train(steps: int, device: torch.device, slow_in: str | None = None) -> None:
    """`slow_in` adds 200 ms to this rank's `data`, `forward` or `backward`, for the report to find."""

    def dawdle(place: str) -> None:
        if place == slow_in:
            time.sleep(0.2)

    def collate(samples: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
        dawdle("data")
        return torch.utils.data.default_collate(samples)

    torch.manual_seed(0)
    inputs = torch.randn(steps * BATCH * dist.get_world_size(), 64)
    data = TensorDataset(inputs, inputs[:, :8].sum(1, keepdim=True))
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data), collate_fn=collate)
    layers = build_model().to(device)
    layers[0].register_forward_pre_hook(lambda *_: dawdle("forward"))
    layers[3].weight.register_hook(lambda _: dawdle("backward"))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    hooks = otel_gpu.instrument(model, optimizer)
    for x, y in loader:
        with otel_gpu.step():
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            mean_loss = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean_loss)
            otel_gpu.record_scalars({"loss": mean_loss})
    hooks.remove()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--slow-rank", type=int, help="make this rank a straggler")
    parser.add_argument("--slow-in", choices=["data", "forward", "backward"], default="data")
    args = parser.parse_args()

    otel_gpu.configure(service_name="ddp-training")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args.steps, device, args.slow_in if dist.get_rank() == args.slow_rank else None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
