"""Run by `test_losses.py` under torchrun. Two ranks must train as one process does."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from comparing import least_budget
from torchdiet import DeepSupervision, DiceLoss, slabwise


class ThreeHeads(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv3d(1, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.Tanh()
        self.body = nn.Sequential(*layers, nn.Conv3d(6, 6, 3, padding=1), nn.Tanh())
        self.heads = nn.ModuleList(nn.Conv3d(6, 4, 1) for _ in range(3))

    def forward(self, x):
        x = self.body(x)
        return [head(F.avg_pool3d(x, 2**level)) for level, head in enumerate(self.heads)]


def criterion(kind, distributed):
    dice = DiceLoss(lambda_ce=1.0, batch_dice=True, distributed=distributed)
    if kind == "a head of weight 0":
        return DeepSupervision(dice, [1, 0.5, 0])
    return lambda outputs, target: DeepSupervision(dice)(outputs[:2], target)


def train(model, loss_of):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(3):  # DistributedDataParallel regroups its buckets after the first
        optimizer.zero_grad()
        losses.append(loss_of())
        losses[-1].backward()
        optimizer.step()
    return losses, [*model.parameters()]


def compare(kind, rank):
    torch.manual_seed(0)
    net = ThreeHeads().double()
    x, labels = torch.randn(3, 1, 8, 48, 12).double(), torch.randint(4, (3, 8, 48, 12))
    plain = copy.deepcopy(net)
    expected = train(plain, lambda: criterion(kind, False)(plain(x), labels))

    x, labels, loss = x.split(2)[rank], labels.split(2)[rank], criterion(kind, True)
    least = least_budget(net, x, loss, target=labels)
    model = slabwise(net, loss=loss, budget=least if rank else 100 * least)
    plan = model.plan(x, target=labels)
    if rank:
        assert plan.work > 1.2
        assert plan.whole == ()  # so the sums over the ranks are no graph break
    else:
        assert plan.work < 1.2
    # With a bucket for each parameter, its collectives start as early as they can.
    options = {"find_unused_parameters": kind == "an unused head", "bucket_cap_mb": 1e-6}
    parallel = DistributedDataParallel(model, **options)
    actual = train(parallel, lambda: parallel(x, target=labels))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def main():
    dist.init_process_group("gloo")
    for kind in ("a head of weight 0", "an unused head"):
        compare(kind, dist.get_rank())
    print(f"rank {dist.get_rank()} agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
