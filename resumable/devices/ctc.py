"""The gradient of the CTC loss, with its sums in a fixed order. CUDA's own kernel adds them in any order."""

import itertools

import torch
import torch.nn.functional as F


def ctc_loss_backward(
    grad: torch.Tensor,
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: list[int],
    target_lengths: list[int],
    losses: torch.Tensor,
    log_alpha: torch.Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Compute what torch's `_ctc_loss_backward` does, by the forward-backward algorithm.

    A sample's "states" are its labels, with a blank before, between and after them.

    Args:
        grad: The gradient of each sample's loss.
        log_probs: Of shape (frames, samples, classes).
        targets: The labels, padded into rows or joined end to end.
        input_lengths: Each sample's frames.
        target_lengths: Each sample's labels.
        losses: Each sample's negative log likelihood.
        log_alpha: By sample, frame and state, the log probability of all alignments that lead there.
        blank: The blank's class.
        zero_infinity: Whether a sample that cannot be aligned gets a gradient of zero.

    Returns:
        The gradient of `log_probs`.
    """
    device = log_probs.device
    by_sample = log_probs.transpose(0, 1)
    samples, frames, _ = by_sample.shape
    labels = _padded_labels(targets.to(device), target_lengths, blank)
    states = labels.new_full((samples, 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    state_counts = [2 * length + 1 for length in target_lengths]

    # The alignments that lead on from a state are those that lead to it when frames and labels are reversed. So
    # torch's forward kernel, which is deterministic, gives them too.
    frames_reversed = _reversed_places(frames, input_lengths, device)[:, :, None]
    labels_reversed = _reversed_places(labels.shape[1], target_lengths, device)
    states_reversed = _reversed_places(states.shape[1], state_counts, device)[:, None, :]
    _, reversed_alpha = torch.ops.aten._ctc_loss.default(
        by_sample.take_along_dim(frames_reversed, 1).transpose(0, 1),
        labels.gather(1, labels_reversed),
        input_lengths,
        target_lengths,
        blank,
    )
    log_beta = reversed_alpha.take_along_dim(frames_reversed, 1).take_along_dim(states_reversed, 2)

    # How likely it is that the alignment passes through each state. Alpha and beta both count the frame itself.
    classes = states[:, None, :].expand(-1, frames, -1)
    log_alpha = log_alpha[:, :, : states.shape[1]]
    occupancy = (log_alpha + log_beta - by_sample.gather(2, classes) + losses[:, None, None]).exp()
    is_state = _is_within(states.shape[1], state_counts, device)[:, None, :]
    occupancy = occupancy.where(is_state & ~log_alpha.isneginf(), 0)

    by_class = torch.zeros_like(by_sample).scatter_add_(2, classes[:, :, 1::2], occupancy[:, :, 1::2])
    by_class[:, :, blank] += occupancy[:, :, ::2].sum(2)
    gradient = (by_sample.exp() - by_class) * grad[:, None, None]

    has_gradient = _is_within(frames, input_lengths, device)
    if zero_infinity:
        has_gradient = has_gradient & ~losses.isinf()[:, None]
    return gradient.where(has_gradient[:, :, None], 0).transpose(0, 1).contiguous()


def _padded_labels(targets: torch.Tensor, lengths: list[int], blank: int) -> torch.Tensor:
    """A row for each sample, as wide as the longest, and filled up with blanks."""
    strides = lengths if targets.ndim == 1 else [targets.shape[1]] * len(lengths)
    starts = [0, *itertools.accumulate(strides[:-1])]
    places = _column(starts, targets.device) + torch.arange(max(lengths), device=targets.device)
    ending_in_blank = F.pad(targets.flatten().long(), (0, 1), value=blank)
    return ending_in_blank[places.where(_is_within(max(lengths), lengths, targets.device), targets.numel())]


def _reversed_places(width: int, lengths: list[int], device: torch.device) -> torch.Tensor:
    """For each length, the places from its last down to 0, and then 0 until the row is `width` wide."""
    return (_column(lengths, device) - 1 - torch.arange(width, device=device)).clamp(min=0)


def _is_within(width: int, lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device) < _column(lengths, device)


def _column(numbers: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)[:, None]
