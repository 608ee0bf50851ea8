"""ScaledAdam, from "Zipformer: A faster and better encoder for automatic speech recognition" (Yao et al., 2023).

A tensor's "size" is the root mean square (RMS) of its values. Checkpoints store the keys of the optimizer's groups and
state, in their order. A parameter's state has:

- `step`: the number of its updates.
- `delta`: its last change, which is the momentum.
- `exp_avg_sq`: the moving average of its squared gradient, as in Adam.
- `rms`, `size_grads`, `size_sq`: unless it is a single number, its size, the latest gradients of the loss with respect
  to that size, and the moving average of their squares.
- `sizes`, `sizes_seen`, `threshold`: with clipping, and for a group's first parameter only, the group's latest gradient
  norms, their number so far, and the norm to clip at.
"""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

_LARGEST_SCALAR = 10.0
# From here on, a tensor's update goes without Adam's bias correction.
_NEGLIGIBLE_CORRECTION = 0.99


class ScaledAdam(Optimizer):
    """Adam whose step is in proportion to each tensor's size (its root mean square), which it also learns.

    It is usually paired with the `Eden` schedule. It needs whole tensors, so FSDP and DeepSpeed refuse it.

    Args:
        params: The parameters, or parameter groups.
        lr: The learning rate. It is relative to a tensor's size, and so is larger than Adam's.
        betas: The decay of the momentum, and that of the moving average of the squared gradient.
        eps: Added to denominators, to avoid dividing by zero.
        scalar_lr_scale: The factor on `lr` for tensors' sizes, and for parameters that are a single number. Those
            parameters are also clamped to between -10 and 10 before each update.
        size_update_period: The number of steps between two updates of a tensor's size.
        param_min_rms: A tensor below this size takes steps as if it had this size, and its size is not learned.
        param_max_rms: A tensor above this size is made to shrink.
        clipping_scale: Clip each group's gradient at this many times the median of its recent norms, such as 2.0. In
            those norms, each tensor's gradient is multiplied by the tensor's size. None clips nothing.
        clipping_update_period: The number of steps between two updates of that median. Nothing is clipped before
            the first.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = rs.optim.ScaledAdam(model.parameters(), lr=0.045, clipping_scale=2.0)
        >>> before = model(torch.ones(4))
        >>> before.backward()
        >>> optimizer.step()
        >>> bool(model(torch.ones(4)) < before)
        True
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        scalar_lr_scale: float = 0.1,
        size_update_period: int = 4,
        param_min_rms: float = 1e-5,
        param_max_rms: float = 3.0,
        clipping_scale: float | None = None,
        clipping_update_period: int = 100,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "scalar_lr_scale": scalar_lr_scale,
            "size_update_period": size_update_period,
            "param_min_rms": param_min_rms,
            "param_max_rms": param_max_rms,
            "clipping_scale": clipping_scale,
            "clipping_update_period": clipping_update_period,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients, and returns the loss.

        Returns:
            What `closure` returned, or None without one.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in parameters:
                if "step" not in self.state[parameter]:
                    self.state[parameter].update(_initial_state(parameter, group["size_update_period"]))

            factor = None
            if group["clipping_scale"] and parameters:
                factor = self._clipping_factor(group, parameters)
            for parameter in parameters:
                gradient = parameter.grad if factor is None else parameter.grad * factor
                _update(parameter, gradient, self.state[parameter], group)
        return loss

    def _clipping_factor(self, group: dict[str, Any], parameters: list[Any]) -> torch.Tensor:
        """Record the norm of the group's gradient, and return the factor of at most 1 that clips it."""
        norms = []
        for parameter in parameters:
            size = self.state[parameter].get("rms", 1)
            norms.append((parameter.grad * size).norm())
        norm = torch.stack(norms).norm()

        # The group's record lives with its first parameter, so that it is saved under a name.
        record = self.state[group["params"][0]]
        period = group["clipping_update_period"]
        if "sizes" not in record:
            record["sizes"] = norm.new_zeros(period)
            record["sizes_seen"] = 0
            record["threshold"] = norm.new_full((), torch.inf)

        seen = record["sizes_seen"]
        record["sizes"][seen % period] = norm
        if seen > 0 and seen % period == 0:
            median = record["sizes"].sort().values[period // 2]
            record["threshold"] = group["clipping_scale"] * median
        record["sizes_seen"] += 1
        return (record["threshold"] / (norm + 1e-20)).clamp(max=1)


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()


def _initial_state(parameter: torch.Tensor, size_update_period: int) -> dict[str, Any]:
    state = {"step": 0, "delta": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
    if parameter.numel() > 1:
        state["rms"] = _rms(parameter)
        state["size_grads"] = parameter.new_zeros(size_update_period)
        state["size_sq"] = parameter.new_zeros(())
    return state


def _update(parameter: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    """Take one step, in place."""
    beta1, beta2 = group["betas"]
    earlier_steps = state["step"]
    state["step"] += 1
    delta = state["delta"].mul_(beta1)
    squares = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    bias_correction = 1 - beta2 ** (earlier_steps + 1)

    if parameter.numel() == 1:
        scale = group["scalar_lr_scale"]
        parameter.clamp_(-_LARGEST_SCALAR, _LARGEST_SCALAR)
    else:
        period = group["size_update_period"]
        state["size_grads"][earlier_steps % period] = (parameter * gradient).sum()
        if earlier_steps % period == period - 1:
            delta.add_(parameter * _relative_size_change(parameter, state, group), alpha=1 - beta1)
        scale = state["rms"].clamp(min=group["param_min_rms"])
        if bias_correction >= _NEGLIGIBLE_CORRECTION:
            bias_correction = 1

    denominator = (squares / bias_correction).sqrt() + group["eps"]
    step_size = scale * group["lr"] * (1 - beta1)
    delta.sub_(gradient / denominator * step_size)
    parameter.add_(delta)


def _relative_size_change(parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    """Measure the tensor's size anew, and return a step of Adam on that size, for a whole period at once."""
    period = group["size_update_period"]
    learning_rate = group["lr"] * group["scalar_lr_scale"]
    gradients = state["size_grads"]
    size = state["rms"].copy_(_rms(parameter))

    decay = group["betas"][1] ** period
    squares = state["size_sq"].mul_(decay).add_(gradients.square().mean(), alpha=1 - decay)
    bias_correction = 1 - decay ** (state["step"] // period)
    change = -learning_rate * bias_correction**0.5 * gradients.sum() / (squares.sqrt() + group["eps"])

    change = change.masked_fill(size < group["param_min_rms"], 0)
    return change.masked_fill(size > group["param_max_rms"], -learning_rate * period)
