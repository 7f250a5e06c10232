"""The update rules. Each is one function, named as its algorithm is in `OptimizationParameters`."""

from torchtpuemb.rules import adagrad, adam, sgd
from torchtpuemb.rules.rule import Rule

RULES = {
    value.name: value
    for family in (sgd, adagrad, adam)
    for value in vars(family).values()
    if isinstance(value, Rule)
}
