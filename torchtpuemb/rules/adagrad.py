"""Rules that divide by the root of a sum of squared gradients."""

from torch import Tensor

from torchtpuemb.rules.arithmetic import bound, follow_leader, proximal_step, where
from torchtpuemb.rules.rule import Settings, Slot, rule
from torchtpuemb.rules.settings import (
    Finite,
    Fixed,
    FixedNonNegative,
    FixedNonPositive,
    FixedPositive,
    Fraction,
    NonNegative,
    Positive,
)


def _divides_by_zero(settings: Settings) -> str | None:
    if settings["initial_accumulator_value"] > 0 or settings.get("eps"):
        return None
    return f"initial_accumulator_value {'or eps ' * ('eps' in settings)}must be greater than 0"


@rule({"accumulators": 0.0}, conflict=_divides_by_zero)
def adagrad(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    *,
    lr: NonNegative = 0.01,
    eps: NonNegative = 1e-10,
) -> tuple[Tensor, ...]:
    """A rate for each element, which falls as its gradients add up.

        a = a + g^2
        w = w - lr*g/(sqrt(a) + eps)

    The defaults are PyTorch's. TensorFlow's are `initial_accumulator_value=0.1, eps=0`.
    """
    accumulators = accumulators + gradient.square()
    return weight - lr * gradient / (accumulators.sqrt() + eps), accumulators


@rule({"accumulators": Slot(0.0, per_row=True)}, conflict=_divides_by_zero)
def row_wise_adagrad(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    *,
    lr: NonNegative = 0.01,
    eps: NonNegative = 1e-10,
) -> tuple[Tensor, ...]:
    """Adagrad with one accumulator for each row, as in TorchRec.

    a = a + mean(g^2 over the row)
    w = w - lr*g/(sqrt(a) + eps)
    """
    accumulators = accumulators + gradient.square().mean(-1, keepdim=True)
    return weight - lr / (accumulators.sqrt() + eps) * gradient, accumulators


@rule({"accumulators": 0.1}, conflict=_divides_by_zero)
def bounded_adagrad(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    *,
    lr: NonNegative = 0.01,
    update_accumulator_first: bool = True,
    max_var_update: FixedNonNegative = 0.0,
    max_accumulator: FixedNonNegative = 0.0,
) -> tuple[Tensor, ...]:
    """Adagrad with limits on the step and on the accumulator. A limit of 0 is no limit.

    a' = min(a + g^2, max_accumulator)
    s = lr*g/sqrt(a' if update_accumulator_first else a)
    w = w - clamp(s, -max_var_update, max_var_update)
    """
    grown = bound(accumulators + gradient.square(), max_accumulator)
    change = lr * gradient / (grown if update_accumulator_first else accumulators).sqrt()
    return weight - bound(change, max_var_update), grown


@rule({"accumulators": 0.1}, conflict=_divides_by_zero)
def proximal_adagrad(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    *,
    lr: NonNegative = 0.01,
    l1: NonNegative = 0.0,
    l2: NonNegative = 0.0,
) -> tuple[Tensor, ...]:
    """Adagrad with L1 and L2 penalties.

    a = a + g^2
    r = lr/sqrt(a)
    w = shrink(w - r*g, r*l1)/(1 + r*l2)
    """
    accumulators = accumulators + gradient.square()
    return proximal_step(weight, gradient, lr / accumulators.sqrt(), l1, l2), accumulators


@rule({"accumulators": 0.0, "momenta": 0.0})
def adagrad_momentum(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    momenta: Tensor,
    *,
    lr: NonNegative = 0.001,
    momentum: NonNegative = 0.0,
    use_nesterov: bool = False,
    exponent: FixedPositive = 2.0,
    beta2: Fraction = 1.0,
    epsilon: Positive = 1e-10,
) -> tuple[Tensor, ...]:
    """Momentum over Adagrad's steps.

    a = a + g^2 if beta2 is 1, else beta2*a + (1 - beta2)*g^2
    s = g/(a + epsilon)^(1/exponent)
    m = momentum*m + s
    w = w - lr*m                  use_nesterov: w - lr*(s + momentum*m)
    """
    accumulators = beta2 * accumulators + where(beta2 == 1, 1, 1 - beta2) * gradient.square()
    scaled = gradient / (accumulators + epsilon) ** (1 / exponent)
    momenta = momentum * momenta + scaled
    return weight - lr * (scaled + momentum * momenta if use_nesterov else momenta), accumulators, momenta


@rule({"accumulators": 0.1, "counters": 0.0})
def frequency_aware_adagrad(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    counters: Tensor,
    *,
    global_step: float,
    lr: NonNegative = 0.01,
    l1_regularization_strength: NonNegative = 0.0,
    l2_regularization_strength: NonNegative = 0.0,
    max_lr_multiplier: Positive = 10.0,
    probability_exponent: Fixed = 0.5,
    accumulator_decay: Fraction = 1.0,
    initial_accumulator_value: Positive = 0.1,
) -> tuple[Tensor, ...]:
    """Adagrad that takes longer steps on rare rows. `T` is the step, from 1.

    c = c + 1
    a = max(accumulator_decay*a + g^2, initial_accumulator_value)
    k = min((T/c)^probability_exponent, max_lr_multiplier)
    w = w - lr*(k*g/sqrt(a) + l1_regularization_strength*sign(w) + l2_regularization_strength*w)
    """
    counters = counters + 1
    accumulators = (accumulator_decay * accumulators + gradient.square()).clamp(min=initial_accumulator_value)
    boost = ((global_step / counters) ** probability_exponent).clamp(max=max_lr_multiplier)
    penalty = l1_regularization_strength * weight.sign() + l2_regularization_strength * weight
    return weight - lr * (boost * gradient / accumulators.sqrt() + penalty), accumulators, counters


@rule({"accumulators": 0.1, "linears": 0.0})
def ftrl(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    linears: Tensor,
    *,
    lr: NonNegative = 0.001,
    l1: NonNegative = 0.0,
    l2: NonNegative = 0.0,
    lr_power: FixedNonPositive = -0.5,
    multiply_linear_by_lr: bool = False,
    beta: NonNegative = 0.0,
) -> tuple[Tensor, ...]:
    """Follow the regularized leader, which sets the weights that L1 outweighs to exactly 0.

        a' = a + g^2,  p = a^-lr_power,  p' = a'^-lr_power
        z = z + g - (p' - p)*w/lr
        w = -shrink(z, l1)/((p' + beta)/lr + 2*l2)

    With `multiply_linear_by_lr`, `z` is kept multiplied by the rate. The weight is computed from the
    slots, so it is not where it started even after a gradient of 0.
    """
    grown = accumulators + gradient.square()
    power = grown**-lr_power
    drift = (power - accumulators**-lr_power) * weight
    if multiply_linear_by_lr:
        linears = linears + lr * gradient - drift
        return follow_leader(linears, lr * l1, power + (beta + 2 * lr * l2)), grown, linears
    linears = linears + gradient - drift * (1 / lr)
    return follow_leader(linears, l1, (power + beta) * (1 / lr) + 2 * l2), grown, linears


def _mdl_conflict(settings: Settings) -> str | None:
    if settings["weight_decay_factor"]:
        return "weight_decay_factor would have no effect, as the weight is computed from the slots; use l2"
    return _divides_by_zero(settings)


@rule({"accumulators": 0.1, "weights": Slot(start=None), "benefits": 0.0}, conflict=_mdl_conflict)
def mdl_adagrad_light(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    weights: Tensor,
    benefits: Tensor,
    *,
    lr: NonNegative = 0.01,
    l2: NonNegative = 0.0,
    lr_power: FixedNonPositive = -0.5,
    min_servable_mdl_benefit: Finite = 0.0,
    mdl_mix_in_margin: Finite = 0.0,
    mdl_benefit_rampup_coeff: Finite = 1.0,
    mdl_min_weight: Finite = 0.0,
    benefit_revisit_scale: FixedNonNegative = 0.0,
    max_event_benefit: FixedNonNegative = 0.0,
    max_total_benefit: FixedNonNegative = 0.0,
    mdl_hard_limit: Finite = 0.0,
    hard_limit_min_benefit: bool = False,
    mdl_regularize: bool = False,
) -> tuple[Tensor, ...]:
    """Adagrad that serves each learnt weight `u` only as far as it has lowered the loss.

        e = clamp(-g*u, max_event_benefit), times benefit_revisit_scale where b < 0
        b = clamp(b + e, max_total_benefit), and at least mdl_hard_limit if hard_limit_min_benefit
        a = a + g^2,  r = lr*a^lr_power
        u = (u - r*g)/(1 + r*l2)
        x = b - min_servable_mdl_benefit + mdl_mix_in_margin
        w = u                         mdl_regularize: 0 if x < 0, else
                                      u*max(sigmoid(mdl_benefit_rampup_coeff*x), mdl_min_weight)

    A limit or scale of 0 is not applied.
    """
    event = bound(-gradient * weights, max_event_benefit)
    if benefit_revisit_scale > 0:
        event = where(benefits < 0, benefit_revisit_scale * event, event)
    benefits = bound(benefits + event, max_total_benefit)
    if hard_limit_min_benefit:
        benefits = benefits.clamp(min=mdl_hard_limit)
    accumulators = accumulators + gradient.square()
    rate = lr * accumulators**lr_power
    served = weights = (weights - rate * gradient) / (1 + rate * l2)
    if mdl_regularize:
        margin = benefits - min_servable_mdl_benefit + mdl_mix_in_margin
        share = (mdl_benefit_rampup_coeff * margin).sigmoid().clamp(min=mdl_min_weight)
        served = where(margin < 0, 0, weights * share)
    return served, accumulators, weights, benefits
