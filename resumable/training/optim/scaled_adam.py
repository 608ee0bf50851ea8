"""ScaledAdam, from "Zipformer: A faster and better encoder for automatic speech recognition" (Yao et al., 2023)."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

_LARGEST_SCALAR = 10.0


class ScaledAdam(Optimizer):
    """Adam whose step is in proportion to each tensor's size, which it also learns.

    With `clipping_scale`, a group's gradient is cut to that many times the median of its recent sizes.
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
        sizing = {
            "size_update_period": size_update_period,
            "param_min_rms": param_min_rms,
            "param_max_rms": param_max_rms,
        }
        clipping = {"clipping_scale": clipping_scale, "clipping_update_period": clipping_update_period}
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "scalar_lr_scale": scalar_lr_scale} | sizing | clipping
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in parameters:
                if "step" not in self.state[parameter]:
                    self.state[parameter].update(_initial_state(parameter, group["size_update_period"]))
            factor = self._clipping(group, parameters) if group["clipping_scale"] and parameters else None
            for parameter in parameters:
                grad = parameter.grad if factor is None else parameter.grad * factor
                _update(parameter, grad, self.state[parameter], group)
        return loss

    def _clipping(self, group: dict[str, Any], parameters: list[Any]) -> torch.Tensor:
        size = torch.stack([(p.grad * self.state[p].get("rms", 1)).norm() for p in parameters]).norm()
        # The group's record lives with its first parameter, so that it is saved under a name.
        state, period = self.state[group["params"][0]], group["clipping_update_period"]
        if "sizes" not in state:
            state.update(sizes=size.new_zeros(period), sizes_seen=0, threshold=size.new_full((), torch.inf))
        state["sizes"][state["sizes_seen"] % period] = size
        if state["sizes_seen"] and state["sizes_seen"] % period == 0:
            state["threshold"] = group["clipping_scale"] * state["sizes"].sort().values[period // 2]
        state["sizes_seen"] += 1
        return (state["threshold"] / (size + 1e-20)).clamp(max=1)


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()


def _initial_state(parameter: torch.Tensor, period: int) -> dict[str, Any]:
    state = {"step": 0, "delta": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
    if parameter.numel() > 1:
        state |= {"rms": _rms(parameter), "size_grads": parameter.new_zeros(period), "size_sq": parameter.new_zeros(())}
    return state


def _update(parameter: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    (beta1, beta2), step, delta = group["betas"], state["step"], state["delta"]
    state["step"] += 1
    delta.mul_(beta1)
    squares = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    correction = 1 - beta2 ** (step + 1)
    if parameter.numel() == 1:
        scale = group["scalar_lr_scale"]
        parameter.clamp_(-_LARGEST_SCALAR, _LARGEST_SCALAR)
    else:
        period = group["size_update_period"]
        state["size_grads"][step % period] = (parameter * grad).sum()
        if step % period == period - 1:
            delta.add_(parameter * _size_step(parameter, state, group), alpha=1 - beta1)
        scale, correction = state["rms"].clamp(min=group["param_min_rms"]), correction if correction < 0.99 else 1
    delta.sub_(grad / ((squares / correction).sqrt() + group["eps"]) * (scale * group["lr"] * (1 - beta1)))
    parameter.add_(delta)


def _size_step(parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    period, rate, grads = group["size_update_period"], group["lr"] * group["scalar_lr_scale"], state["size_grads"]
    rms, decay = state["rms"].copy_(_rms(parameter)), group["betas"][1] ** period
    squares = state["size_sq"].mul_(decay).add_(grads.square().mean(), alpha=1 - decay)
    change = -rate * (1 - decay ** (state["step"] // period)) ** 0.5 * grads.sum() / (squares.sqrt() + group["eps"])
    return change.masked_fill(rms < group["param_min_rms"], 0).masked_fill(rms > group["param_max_rms"], -rate * period)
