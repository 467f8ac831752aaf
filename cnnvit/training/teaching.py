"""A loss by which a small model learns a better one's frozen features, beside the labels."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

WEIGHT = 8  # of the features' part of the loss
COMPONENTS = 384  # the teacher's features are reduced to so many


class Teaching(nn.Module):
    """A linear layer on the student's own features must point where the teacher's do.

    The teacher saw each image whole, and the student sees it cropped and mirrored.
    """

    targets: Tensor

    def __init__(self, head: nn.Linear, student: Tensor, teacher: Tensor, smoothing: float) -> None:
        """`student` and `teacher` are the two models' features of the training images."""
        super().__init__()
        self.smoothing = smoothing
        left, lengths, _ = torch.pca_lowrank(teacher, min(COMPONENTS, *teacher.shape))
        targets = left * lengths
        self.register_buffer("targets", targets / targets.std(), persistent=False)
        self.projection = _regression(student, self.targets)
        head.register_forward_pre_hook(self._keep_features)

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.features = inputs[0].flatten(1)[:, : self.projection.in_features]

    def forward(self, logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        agreement = cosine_similarity(self.projection(self.features), self.targets[rows])
        of_labels = cross_entropy(logits, labels, label_smoothing=self.smoothing)
        return of_labels + WEIGHT * (1 - agreement.mean())


def _regression(inputs: Tensor, targets: Tensor) -> nn.Linear:
    """A layer that starts at random would wreck the student's features in the first steps."""
    mean = inputs.mean(dim=0)
    centred = inputs - mean
    products = centred.T @ centred
    penalty = (products.diagonal().mean() + 1e-6) * torch.eye(len(mean))
    weight = torch.linalg.solve(products + penalty, centred.T @ targets).T
    layer = nn.Linear(len(mean), targets.shape[1])
    layer.load_state_dict({"weight": weight, "bias": -weight @ mean})
    return layer
