"""Three ways to train the same model on the same images. Each calls `tick` after a step."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import keep_freed_memory
from cnnvit.training.loop import fit, learning_rate, start

Examples = tuple[Tensor, Tensor]
Tick = Callable[[], bool]  # called after each step; true means stop
STEPS = 35_200


class Pictures(Dataset[tuple[Tensor, int]]):
    """As torchvision's CIFAR100 serves them: one PIL image at a time."""

    def __init__(self, examples: Examples, recipe: Recipe) -> None:
        self.images, self.labels = examples[0].numpy(), examples[1].tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(recipe.image_size, padding=recipe.crop_padding),
                transforms.RandomHorizontalFlip(0.5 * recipe.flip),
                transforms.ToTensor(),
                transforms.Normalize(recipe.mean, recipe.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def _loader(train: Examples, recipe: Recipe, machine: Machine, workers: int) -> DataLoader[Any]:
    return DataLoader(
        Pictures(train, recipe),
        recipe.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=machine.device.type == "cuda",
    )


def _optimiser(model: nn.Module, recipe: Recipe, fused: bool | None) -> tuple[Any, Any]:
    optimiser = torch.optim.AdamW(
        model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=fused
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: learning_rate(step, STEPS, recipe) / recipe.lr
    )
    return optimiser, schedule


def stock(
    model: nn.Module, train: Examples, recipe: Recipe, machine: Machine, workers: int, tick: Tick
) -> None:
    """A tutorial's loop: DataLoader, torchvision transforms, fp32."""
    optimiser, schedule = _optimiser(model.to(machine.device), recipe, fused=None)
    loader = _loader(train, recipe, machine, workers)
    while True:
        for images, labels in loader:
            optimiser.zero_grad()
            cross_entropy(model(images.to(machine.device)), labels.to(machine.device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            optimiser.step()
            schedule.step()
            if tick():
                return


def peer(
    model: nn.Module, train: Examples, recipe: Recipe, machine: Machine, workers: int, tick: Tick
) -> None:
    """Lightning with the machine's best precision, channels last, and no logging."""
    import lightning

    class Classifier(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        def training_step(self, batch: Examples) -> Tensor:
            images = batch[0].contiguous(memory_format=torch.channels_last)
            return cross_entropy(self.model(images), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.should_stop = tick()

        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            # Lightning's own clipping refuses a fused optimiser in mixed precision.
            nn.utils.clip_grad_norm_(self.parameters(), recipe.clip_norm)

        def configure_optimizers(self) -> Any:
            optimiser, schedule = _optimiser(self, recipe, fused=machine.precision != "fp16")
            return [optimiser], [{"scheduler": schedule, "interval": "step"}]

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    precision: Any = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(machine.precision, "32-true")
    lightning.Trainer(
        accelerator=machine.device.type,
        devices=1,
        precision=precision,
        max_epochs=-1,
        barebones=True,
    ).fit(Classifier(), _loader(train, recipe, machine, workers))


def ours(
    model: nn.Module, train: Examples, recipe: Recipe, machine: Machine, workers: int, tick: Tick
) -> None:
    keep_freed_memory()
    few = (train[0][:2], train[1][:2])  # the others do not validate either
    endless = recipe.model_copy(update={"epochs": 100_000})
    for _ in fit(start(model, recipe, machine), endless, 0, train, few, machine):
        if tick():
            return


CONTESTANTS = {"stock": stock, "peer": peer, "cnnvit": ours}
