"""Rules that keep no estimate of the gradient's size."""

from torch import Tensor

from torchtpuemb.rules.arithmetic import average, where
from torchtpuemb.rules.rule import rule
from torchtpuemb.rules.settings import Betas, Finite, NonNegative, OpenFraction, Positive

_EXACT_STEPS = 2**24


@rule()
def stochastic_gradient_descent(weight: Tensor, gradient: Tensor, *, lr: NonNegative = 0.01) -> Tensor:
    """Plain gradient descent.

    w = w - lr*g
    """
    return weight - lr * gradient


@rule({"momenta": 0.0})
def momentum(
    weight: Tensor,
    gradient: Tensor,
    momenta: Tensor,
    *,
    lr: NonNegative = 0.01,
    momentum: NonNegative = 0.9,
    use_nesterov: bool = False,
) -> tuple[Tensor, ...]:
    """Gradient descent with momentum, as `torch.optim.SGD` has it.

    m = momentum*m + g
    w = w - lr*m                  use_nesterov: w - lr*(g + momentum*m)
    """
    momenta = momentum * momenta + gradient
    return weight - lr * (gradient + momentum * momenta if use_nesterov else momenta), momenta


@rule({"momenta": 0.0})
def lion(
    weight: Tensor,
    gradient: Tensor,
    momenta: Tensor,
    *,
    lr: NonNegative = 1e-4,
    betas: Betas = (0.9, 0.99),
    use_non_lazy_lion: bool = False,
) -> tuple[Tensor, ...]:
    """Steps of one size, in the direction of a moving average.

        w = w - lr*sign(beta1*m + (1 - beta1)*g)
        m = beta2*m + (1 - beta2)*g

    With `use_non_lazy_lion`, rows that were not looked up are updated too, with `g = 0`.
    """
    beta1, beta2 = betas
    return weight - lr * average(momenta, gradient, beta1).sign(), average(momenta, gradient, beta2)


@rule()
def assign(weight: Tensor, gradient: Tensor) -> Tensor:
    """Overwrite each row with its gradient, which makes a table a store of values.

    w = g
    """
    return gradient


@rule({"last_hit_step": 0.0}, counts_hits=True)
def frequency_estimator(
    weight: Tensor,
    gradient: Tensor,
    last_hit_step: Tensor,
    *,
    global_step: float,
    tau: OpenFraction = 0.1,
    max_delta: Positive = 1000.0,
    outlier_threshold: Positive = 100.0,
    weight_exponent: Finite = 1.0,
) -> tuple[Tensor | float, ...]:
    """Track the mean number of steps between the lookups of each row. `T` is the step, from 1.

        gap = T - last_hit_step
        c = min(gap, max_delta)
        w = c if gap >= outlier_threshold*w, else (1 - tau)*w + tau*c
        last_hit_step = T

    Every lookup in training mode is a hit, and gradients are ignored. The table should start at
    `max_delta`. A row's frequency is `1/w`, and its sampling weight `(w/max_delta)^weight_exponent`.

    A float32 cannot hold every step from 2^24 on, so `last_hit_step` is then `-1 - T mod 2^24`.
    """
    in_lap = global_step % _EXACT_STEPS
    since_mark = in_lap + (last_hit_step + 1)
    since_mark = where(since_mark > 0, since_mark, since_mark + _EXACT_STEPS)
    gap = where(last_hit_step < 0, since_mark, (global_step - in_lap - last_hit_step) + in_lap)
    capped = gap.clamp(max=max_delta)
    weight = where(gap >= outlier_threshold * weight, capped, average(capped, weight, tau))
    return weight, global_step - (global_step >= _EXACT_STEPS) * (global_step + 1 + in_lap)
