"""The counting module (Zhang, Hare and Prügel-Bennett, ICLR 2018)."""

import torch
from torch import Tensor, nn

from relvqa.utils.boxes import box_iou
from relvqa.utils.packing import Segments, promote_to_float32


def soft_one_hot(count: Tensor, max_count: int) -> Tensor:
    """max(0, 1 - |min(count, max_count) - k|) for k = 0..max_count: [...] -> [..., max_count + 1]"""
    distance = count.clamp(max=max_count).unsqueeze(-1) - torch.arange(max_count + 1, device=count.device)
    return (1 - distance.abs()).relu()


class PiecewiseLinear(nn.Module):
    """A learned monotone map of [0, 1] onto itself. Segment k, of 16 of equal width, rises by |w_k| / sum |w|."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        increments = self.weight.abs() / self.weight.abs().sum()
        scaled = x.flatten() * increments.shape[0]
        segment = scaled.detach().long().clamp(0, increments.shape[0] - 1)
        start = (increments.cumsum(0) - increments).gather(0, segment)
        return torch.addcmul(start, scaled - segment, increments.gather(0, segment)).view(x.shape)


class Counter(nn.Module):
    """Counts the distinct boxes among the ten most attended, as a soft one-hot vector over 0..10.

        a_i = sigmoid(logit_i)      R_ij = a_i a_j      D_ij = 1 - IoU(box_i, box_j)
        X_ij = f4(R_ij) f5(D_ij)
        s_i  = 1 / sum_j f3(1 - |a_i - a_j|) prod_k f3(1 - |X_ik - X_jk|)
        c    = sqrt( sum_ij f1(R_ij) f2(D_ij) s_i s_j + sum_i s_i f1(a_i^2) )
        out_k = f8( mean |f6(a) - 0.5| + mean |f7(D) - 0.5| ) max(0, 1 - |c - k|)

    Shapes: logits [N, G], box [N, 4] -> [B, G, 11]
    """

    objects = 10
    out_channels = objects + 1

    def __init__(self) -> None:
        super().__init__()
        self.f = nn.ModuleList(PiecewiseLinear() for _ in range(8))

    def forward(self, logits: Tensor, box: Tensor, regions: Segments) -> Tensor:
        # Missing regions have a = 0 and one common box, independently of the rest of the batch.
        attended = regions.to_dense(promote_to_float32(logits), -torch.inf, self.objects).transpose(1, 2)
        top, index = attended.topk(self.objects, dim=2)
        boxes = regions.to_dense(box.to(top.dtype), -2.0, self.objects)
        boxes = boxes.gather(1, index.flatten(1).unsqueeze(2).expand(-1, -1, 4)).view(*index.shape, 4)
        a = top.sigmoid()
        distance = 1 - box_iou(boxes.unsqueeze(-2), boxes.unsqueeze(-3))
        *_, f6, f7, f8 = self.f
        confidence = f8((f6(a) - 0.5).abs().mean(-1) + (f7(distance) - 0.5).abs().mean((-1, -2)))
        return confidence.unsqueeze(-1) * soft_one_hot(self._compute_count(a, distance), self.objects)

    def _compute_count(self, a: Tensor, distance: Tensor) -> Tensor:
        """c, from a [..., n] and D [..., n, n]."""
        f1, f2, f3, f4, f5, *_ = self.f
        relevance = a.unsqueeze(-1) * a.unsqueeze(-2)
        x = f4(relevance) * f5(distance)
        similarity = f3(1 - (a.unsqueeze(-1) - a.unsqueeze(-2)).abs())
        # One factor at a time: the gradient of `prod` searches for zeros, which synchronizes with the device.
        for factor in f3(1 - (x.unsqueeze(-2) - x.unsqueeze(-3)).abs()).unbind(-1):
            similarity = similarity * factor
        scale = 1 / similarity.sum(-1)
        pairs = (f1(relevance) * f2(distance) * scale.unsqueeze(-1) * scale.unsqueeze(-2)).sum((-1, -2))
        singles = (scale * f1(a * a)).sum(-1)
        return ((pairs + singles).clamp(min=0) + 1e-20).sqrt()
