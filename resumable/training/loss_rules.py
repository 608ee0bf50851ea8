"""What the `.loss` of a Hugging Face output is a mean or a sum of, which the output itself does not say."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from resumable.errors import ResumableError

# The first rules took every loss for a mean over all samples. The latest also know the speech losses, some of which are
# sums, and leave out the samples that a data set could not read.
FIRST_RULES = 1
LATEST_RULES = 2

_IGNORED_LABEL = -100
_CTC_OUTPUT = "CausalLMOutput"  # What every *ForCTC model returns, as do a few language models.
_CONTRASTIVE_OUTPUTS = ("Wav2Vec2ForPreTrainingOutput", "Wav2Vec2ConformerForPreTrainingOutput")


class Reduction(NamedTuple):
    """How a batch's losses became one number.

    Args:
        weight: The number of labels or frames behind the loss. None is one for each sample.
        is_sum: Whether the loss is their sum, and not their mean.
    """

    weight: torch.Tensor | None
    is_sum: bool = False


class LossRules:
    """Tells the reduction behind a Hugging Face loss.

    A run keeps the `version` of the rules that it began under, as other weights would give it other bits.

    Args:
        models: The run's models by name, whose configs say how a CTC loss is reduced. More may be added later.
    """

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.version = LATEST_RULES
        self._models = models
        self._has_warned = False

    def sample_count(self, asked_for: int, loaded: int | None) -> int:
        """A batch's default weight, from how many samples were `asked_for`, and how many were `loaded` if known."""
        return loaded if loaded and self.version > FIRST_RULES else asked_for

    def reduction(self, result: Any, batch: Any, model: nn.Module | None = None) -> Reduction:
        """Find what `result.loss` is a mean or a sum of.

        Args:
            result: The model's output.
            batch: What the model was given.
            model: The model, where it is known. Otherwise it is one of the run's.

        Raises:
            ResumableError: The run's models reduce a CTC loss in different ways, or the batch lacks its labels.
        """
        models = self._models.values() if model is None else [model]
        output_class = type(result).__name__
        ctc_reductions = _ctc_reductions(models) if output_class == _CTC_OUTPUT else set()
        is_contrastive = output_class in _CONTRASTIVE_OUTPUTS

        if self.version == FIRST_RULES:
            if "sum" in ctc_reductions or is_contrastive:
                self._warn_once()
            return Reduction(_label_count(result, batch))

        if len(ctc_reductions) > 1:
            raise ResumableError(
                f"The models' ctc_loss_reduction values are {sorted(ctc_reductions)}, so this loss may be either. "
                "Return rs.Sum(output.loss) if it is a sum, or output.loss if it is a mean.",
                kind="ambiguous_reduction",
            )
        if ctc_reductions:
            # CTC's "mean" divides each sample's loss by its number of labels, and then averages over the samples.
            return Reduction(None, is_sum="sum" in ctc_reductions)
        if is_contrastive:
            masked_frames = _batch_entry(batch, "mask_time_indices").count_nonzero()
            return Reduction(masked_frames, is_sum=True)
        return Reduction(_label_count(result, batch))

    def _warn_once(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        warnings.warn(
            "This model's loss is a sum, but the run began under a release that weighted it as a mean, so the "
            "gradient depends on how a step is split. The run keeps that weighting, to end on the same bits. "
            "For the right weighting, start a new run; init= can give it this run's weights.",
            stacklevel=2,
        )


def _ctc_reductions(models: Iterable[nn.Module]) -> set[str]:
    """The `ctc_loss_reduction` of each config in the models, also of a model that another module wraps."""
    reductions = set()
    for model in models:
        for module in model.modules():
            config = getattr(module, "config", None)
            reduction = getattr(config, "ctc_loss_reduction", None)
            if isinstance(reduction, str):
                reductions.add(reduction)
    return reductions


def _label_count(result: Any, batch: Any) -> torch.Tensor | None:
    """How many labels the loss is the mean of; None where that is one for each sample."""
    logits = getattr(result, "logits", None)
    if logits is not None and logits.ndim < 3:
        return None  # One prediction for each sample, as in classification.
    labels = _batch_entry(batch, "labels")
    if labels.is_floating_point():
        return None  # Regression targets, and not tokens.
    if logits is not None and logits.shape[:2] != labels.shape:
        return None  # Not one label for each position.
    if "CausalLM" in type(result).__name__:
        labels = labels[..., 1:]  # Each label is predicted from the position before it, so the first never is.
    return (labels != _IGNORED_LABEL).sum()


def _batch_entry(batch: Any, name: str) -> torch.Tensor:
    entry = batch.get(name) if isinstance(batch, Mapping) else None
    if entry is None:
        raise ResumableError(
            f"This output's .loss is weighted by its {name}, but the batch has no {name!r} entry. "
            "Add one, or return rs.Output(output.loss, weight=...), with rs.Sum(output.loss) if the loss is a sum.",
            kind="missing_labels",
        )
    return entry
