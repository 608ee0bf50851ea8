"""torchmetrics' objects, tracked or inside the loss; and the generators in Albumentations' transforms."""

import functools

import albumentations
import numpy as np
import torch
import torchmetrics
from torch import nn

import resumable as rs
from tests.conformance.harness import Case, Job, squared_error

SAMPLE = {"AUROC, tracked", "MetricCollection, in the loss", "geometric, 2 workers"}


def _numbers(outputs, targets):
    return outputs[:, 0], targets[:, 0]


def _labels(outputs, targets):
    return outputs[:, 0].sigmoid(), (targets[:, 0] > 0).long()


def _values(outputs, targets):
    return (outputs[:, 0],)


def _collection():
    return torchmetrics.MetricCollection([torchmetrics.Precision("binary"), torchmetrics.Recall("binary")])


METRICS = {
    "MeanMetric": (torchmetrics.MeanMetric, _values),
    "MaxMetric": (torchmetrics.MaxMetric, _values),
    "CatMetric": (torchmetrics.CatMetric, _values),
    "RunningMean": (functools.partial(torchmetrics.RunningMean, window=3), _values),
    "MeanSquaredError": (torchmetrics.MeanSquaredError, _numbers),
    "PearsonCorrCoef": (torchmetrics.PearsonCorrCoef, _numbers),
    "SpearmanCorrCoef": (torchmetrics.SpearmanCorrCoef, _numbers),
    "Accuracy": (functools.partial(torchmetrics.Accuracy, "binary"), _labels),
    "AUROC": (functools.partial(torchmetrics.AUROC, "binary"), _labels),
    "ConfusionMatrix": (functools.partial(torchmetrics.ConfusionMatrix, "binary"), _labels),
    "MetricCollection": (_collection, _labels),
    "MinMaxMetric": (lambda: torchmetrics.MinMaxMetric(torchmetrics.MeanSquaredError()), _numbers),
    "BootStrapper": (lambda: torchmetrics.BootStrapper(torchmetrics.MeanSquaredError(), 4), _numbers),
}


def _measuring(make, arguments, is_tracked, run):
    metric = make()
    if run and is_tracked:
        run.track("metric", metric)

    def loss(model, batch):
        if not model.training:
            return squared_error(model, batch)
        metric.update(*arguments(model(batch[0]).detach(), batch[1]))
        result = metric.compute()
        parts = result.values() if isinstance(result, dict) else [result]
        return rs.Output(squared_error(model, batch), metrics={"so_far": sum(part.double().sum() for part in parts)})

    return loss


def _pipeline(name):
    transforms = {
        "geometric": lambda: [albumentations.HorizontalFlip(), albumentations.Affine(rotate=(-30, 30), p=0.8)],
        "colour": lambda: [
            albumentations.ColorJitter(p=0.8),
            albumentations.GaussNoise(),
            albumentations.CoarseDropout(),
        ],
        "OneOf": lambda: [albumentations.OneOf([albumentations.Blur(3), albumentations.RandomGamma()], p=0.8)],
        "SomeOf": lambda: [albumentations.SomeOf([albumentations.VerticalFlip(), albumentations.ChannelShuffle()], 1)],
    }
    return albumentations.Compose(transforms[name]())


class Pictures:
    def __init__(self, name):
        self.images = np.random.default_rng(0).integers(256, size=(16, 16, 16, 3), dtype=np.uint8)
        self.transform = _pipeline(name)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.transform(image=self.images[index])["image"]
        return torch.from_numpy(image.copy()).flatten() / 255, torch.tensor([index / 16])


def cases():
    found = []
    for name, (make, arguments) in METRICS.items():
        for place, is_tracked in ("tracked", True), ("in the loss", False):
            job = Job(make_loss=functools.partial(_measuring, make, arguments, is_tracked))
            found.append(("torchmetrics", f"{name}, {place}", job))
    for name in "geometric", "colour", "OneOf", "SomeOf":
        for workers in 0, 2:
            job = Job(
                lambda: nn.Linear(768, 1),
                data=functools.partial(Pictures, name),
                loader=functools.partial(dict, num_workers=workers),
            )
            found.append(("Albumentations", f"{name}, {workers} workers", job))
    return [Case(group, name, job, name in SAMPLE) for group, name, job in found]
