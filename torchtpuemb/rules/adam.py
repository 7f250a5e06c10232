"""Rules that divide by the root of a moving estimate of the squared gradient."""

from torch import Tensor

from torchtpuemb.rules.arithmetic import average, follow_leader, proximal_step
from torchtpuemb.rules.rule import rule
from torchtpuemb.rules.settings import Betas, Decay, Fraction, NonNegative, Positive


@rule({"momenta": 0.0, "velocities": 0.0})
def adam(
    weight: Tensor,
    gradient: Tensor,
    momenta: Tensor,
    velocities: Tensor,
    *,
    step: float,
    lr: NonNegative = 0.001,
    betas: Betas = (0.9, 0.999),
    epsilon: Positive = 1e-8,
    use_non_lazy_adam: bool = False,
    use_sum_inside_sqrt: bool = False,
    bias_correction: bool = True,
) -> tuple[Tensor, ...]:
    """Moving averages of the gradient and of its square.

        m = beta1*m + (1 - beta1)*g
        v = beta2*v + (1 - beta2)*g^2
        w = w - lr*m/(sqrt(v) + epsilon)      use_sum_inside_sqrt: w - lr*m/sqrt(v + epsilon^2)

    With `bias_correction`, the last line sees `m/(1 - beta1^t)` and `v/(1 - beta2^t)` at update `t`, as
    in `torch.optim.Adam`. TensorFlow has none. With `use_non_lazy_adam`, rows that were not looked up are
    updated too, with `g = 0`.
    """
    beta1, beta2 = betas
    momenta = average(momenta, gradient, beta1)
    velocities = average(velocities, gradient.square(), beta2)
    if bias_correction:
        root = (1 - beta2**step) ** 0.5
        lr, epsilon = lr * root / (1 - beta1**step), epsilon * root
    size = (velocities + epsilon**2).sqrt() if use_sum_inside_sqrt else velocities.sqrt() + epsilon
    return weight - lr * momenta / size, momenta, velocities


@rule({"accumulators": 0.0, "updates": 0.0})
def adadelta(
    weight: Tensor,
    gradient: Tensor,
    accumulators: Tensor,
    updates: Tensor,
    *,
    lr: NonNegative = 1.0,
    rho: Fraction = 0.9,
    epsilon: Positive = 1e-6,
) -> tuple[Tensor, ...]:
    """Steps that take their size from earlier steps.

    a = rho*a + (1 - rho)*g^2
    s = g*sqrt(u + epsilon)/sqrt(a + epsilon)
    u = rho*u + (1 - rho)*s^2
    w = w - lr*s
    """
    accumulators = average(accumulators, gradient.square(), rho)
    change = gradient * ((updates + epsilon) / (accumulators + epsilon)).sqrt()
    return weight - lr * change, accumulators, average(updates, change.square(), rho)


@rule({"ms": 0.0, "mom": 0.0})
def rms_prop(
    weight: Tensor,
    gradient: Tensor,
    ms: Tensor,
    mom: Tensor,
    *,
    lr: NonNegative = 0.001,
    rho: Fraction = 0.9,
    momentum: NonNegative = 0.0,
    epsilon: NonNegative = 1e-8,
) -> tuple[Tensor, ...]:
    """Steps divided by the root of the mean square. Unlike PyTorch's, epsilon is inside the root.

    ms = rho*ms + (1 - rho)*g^2
    mom = momentum*mom + lr*g/sqrt(ms + epsilon)
    w = w - mom
    """
    ms = average(ms, gradient.square(), rho)
    mom = momentum * mom + lr * gradient / (ms + epsilon).sqrt()
    return weight - mom, ms, mom


@rule({"ms": 1.0, "mom": 0.0, "mg": 0.0})
def centered_rms_prop(
    weight: Tensor,
    gradient: Tensor,
    ms: Tensor,
    mom: Tensor,
    mg: Tensor,
    *,
    lr: NonNegative = 0.001,
    rho: Fraction = 0.9,
    momentum: NonNegative = 0.0,
    epsilon: NonNegative = 1e-8,
) -> tuple[Tensor, ...]:
    """RmsProp with the gradient's variance in place of its mean square.

    ms = rho*ms + (1 - rho)*g^2
    mg = rho*mg + (1 - rho)*g
    mom = momentum*mom + lr*g/sqrt(ms - mg^2 + epsilon)
    w = w - mom
    """
    ms, mg = average(ms, gradient.square(), rho), average(mg, gradient, rho)
    variance = (ms - mg.square()).clamp(min=0)  # rounding takes it below 0 under a steady gradient
    mom = momentum * mom + lr * gradient / (variance + epsilon).sqrt()
    return weight - mom, ms, mom, mg


def _yogi_moment(moment: Tensor, gradient: Tensor, beta2: float, tanh: bool) -> Tensor:
    squared = gradient.square()
    direction = (10 * (squared - moment)).tanh() if tanh else (squared - moment).sign()
    return moment + (1 - beta2) * direction * squared


@rule({"v": 1e-6, "m": 0.0})
def proximal_yogi(
    weight: Tensor,
    gradient: Tensor,
    v: Tensor,
    m: Tensor,
    *,
    lr: NonNegative = 0.01,
    l1: NonNegative = 0.0,
    l2: NonNegative = 0.0,
    beta1: Decay = 0.9,
    beta2: Decay = 0.999,
    epsilon: Positive = 1e-3,
    tanh: bool = False,
) -> tuple[Tensor, ...]:
    """Adam with a second moment that moves by addition, and L1 and L2 penalties. No bias is corrected.

    m = beta1*m + (1 - beta1)*g
    v = v + (1 - beta2)*sign(g^2 - v)*g^2         tanh: tanh(10*x) for sign(x)
    r = lr/(sqrt(v) + epsilon)
    w = shrink(w - r*m, r*l1)/(1 + r*l2)
    """
    m, v = average(m, gradient, beta1), _yogi_moment(v, gradient, beta2, tanh)
    return proximal_step(weight, m, lr / (v.sqrt() + epsilon), l1, l2), v, m


@rule({"vs": 0.1, "linears": 0.0})
def online_yogi(
    weight: Tensor,
    gradient: Tensor,
    vs: Tensor,
    linears: Tensor,
    *,
    lr: NonNegative = 0.01,
    l1: NonNegative = 0.0,
    l2: NonNegative = 0.0,
    beta2: Decay = 0.999,
    tanh: bool = False,
) -> tuple[Tensor, ...]:
    """Ftrl over Yogi's second moment.

    v' = v + (1 - beta2)*sign(g^2 - v)*g^2        tanh: tanh(10*x) for sign(x)
    z = z + g - (sqrt(v') - sqrt(v))*w/lr
    w = -shrink(z, l1)/(sqrt(v')/lr + 2*l2)
    """
    moved = _yogi_moment(vs, gradient, beta2, tanh)
    root = moved.sqrt()
    linears = linears + gradient - (root - vs.sqrt()) * weight * (1 / lr)
    return follow_leader(linears, l1, root * (1 / lr) + 2 * l2), moved, linears
