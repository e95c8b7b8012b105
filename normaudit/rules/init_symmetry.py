from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.probe.weights import set_at
from normaudit.remedies import Redraw
from normaudit.rules.rule import Hit, Rule, always
from normaudit.trace.graph import Op
from normaudit.trace.queries import weights_of
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    suspects: dict[str, tuple[Op, Op]] = {}
    for layer in examination.trace.layers:
        for weight in weights_of(layer):
            is_matrix = len(weight.shape) > 1 and weight.value is not None and weight.value.requires_grad
            if (
                is_matrix
                and examination.weights(weight).is_constant
                and weight.numel > 1
                and not examination.is_pretrained(layer)
            ):
                suspects.setdefault(weight.path, (layer, weight))
    last = examination.trace.layers[-1:]
    if all(
        layer in last and examination.is_returned(layer) and weights_of(layer) == [w] for layer, w in suspects.values()
    ):
        return  # each output has its own target, so a constant last layer learns at once
    stuck = examination.stuck_weights({name: _unit_dim(*pair) for name, pair in suspects.items()})
    blamed = [suspects[name] for name in stuck]
    for (layer, weight), state in zip(blamed, stuck.values()):
        value = examination.weights(weight).mean
        if state.has_gradient:
            effect = f"all {layer.units} units get the same gradient and are still identical after {state.steps} steps"
        else:
            effect = f"it has had no gradient after {state.steps} steps, and never will"
        yield Hit(
            "error",
            set_at(layer, weight),
            [layer],
            f"every value of {weight.path} starts at {value:.2g}, so {effect}",
            "draw it at random, with kaiming_normal_ or xavier_uniform_"
            + ("" if state.has_gradient else " (of two factors, only one may be zero)"),
            {"value": value, "steps": state.steps},
            [set_at(*other) for other in blamed],
            Redraw(),
            onset=layer,
        )


def _unit_dim(layer: Op, weight: Op) -> int | None:
    """The axis of a weight along which its output units lie."""
    if (
        layer.kind is Kind.EMBEDDING
        or layer.has(Trait.TRANSPOSED)
        or (layer.spec.kind is Kind.PRODUCT and weight is layer.weight)
    ):
        return 1 if layer.spec.kind is not Kind.PRODUCT else -1
    return 0


RULE = Rule(
    "init-symmetry", check, needs={Evidence.WEIGHTS: always, Evidence.VALUES: always}, judges_init=True, precedence=2
)
