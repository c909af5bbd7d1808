"""A job of several ranks that ends badly. A fault applies to every rank, or to the one after `@`."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
faults = {name for name, _, at in (each.partition("@") for each in sys.argv[1:]) if at in ("", str(rank))}


def give_up_after(seconds):
    if rank == 0:
        threading.Timer(seconds, os.kill, (os.getppid(), signal.SIGTERM)).start()


class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
        if step == 5 and "forward" in faults:
            x = x.view(-1, 7)
        return super().forward(x)


def upload():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as on another host, whose launcher knows nothing yet
    time.sleep(7)


def train():
    global step
    loader = torch.utils.data.DataLoader(torch.randn(32, 16), 4, num_workers=int("workers" in faults))
    for step, x in enumerate(loader):
        if step == 6 and "miss" in faults:
            try:
                {}["cached"]
            except KeyError:
                model(x).sum().backward()
        model(x).square().mean().backward()
        optimizer.step()
        if step == 5:
            if "key" in faults:
                {}["val_loss"]
            if "abort" in faults:
                os.abort()
            if "kill" in faults:
                os.kill(os.getpid(), signal.SIGKILL)
            if "term" in faults:
                os.kill(os.getpid(), signal.SIGTERM)
            if "leave" in faults:
                sys.exit()
            if any(each.startswith("late") for each in sys.argv):
                dist.set_timeout(timedelta(seconds=3))
            if "late" in faults:
                upload()


if any(each.startswith("lock") for each in sys.argv):
    give_up_after(9)
    if "lock" in faults:
        threading.Event().wait()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Net(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    train()
except RuntimeError as error:
    if "wrap" in faults:
        raise OSError("training failed") from error
    raise
for turn in range(5):
    odd = faults if turn == 3 else set()
    scores = torch.ones(160 if "size" in odd else 128, dtype=torch.int32 if "type" in odd else torch.float32)
    if "operation" in odd:
        threading.Timer(4, os.kill, (os.getppid(), signal.SIGTERM)).start()
        dist.broadcast(scores, 0)
    else:
        dist.all_gather([torch.empty_like(scores) for _ in range(world)], scores)
dist.destroy_process_group()
