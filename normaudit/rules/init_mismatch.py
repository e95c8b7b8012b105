import math
from collections import defaultdict
from collections.abc import Iterator

from normaudit.findings import Evidence, Location
from normaudit.probe.examination import Examination
from normaudit.probe.signal import Run
from normaudit.probe.weights import set_at
from normaudit.remedies import Redraw
from normaudit.rules.init_advice import suited_init, used_init
from normaudit.rules.rule import Hit, Rule, always, plural, short
from normaudit.trace.activations import activation_after, title_of
from normaudit.trace.graph import Op
from normaudit.trace.table import Trait

_FADING = 1e-2  # from here on, dead units are a symptom
_RESTORED = 1e-2


def check(examination: Examination) -> Iterator[Hit]:
    limits, levels = examination.thresholds, examination.levels
    vanishing = limits.vanishing_sgd if examination.setup.optimizer.value == "SGD" else limits.vanishing
    for run in examination.runs:
        if run.ends_in_norm and levels[run.ends_in_norm].signal > _RESTORED:
            continue
        hidden = (
            run.layers
            if activation_after(run.layers[-1]) and not _is_output(run.layers[-1], examination)
            else run.layers[:-1]
        )
        judged = [layer for layer in run.layers if layer not in examination.unjudged]
        growth = {layer: levels[layer].ratio * levels[layer].first_gain for layer in judged}
        if len(hidden) > 1 and levels[hidden[-1]].ratio < vanishing:
            ratio = levels[hidden[-1]].ratio
            onset = next(layer for layer in hidden if levels[layer].ratio < max(_FADING, ratio * 1.001))
            yield _hit(examination, run, hidden, ratio, onset)
        elif len(judged) > 1 and not max(growth.values()) <= limits.exploding:
            onset = next(layer for layer in judged if not growth[layer] <= limits.exploding)
            squashed = activation_after(onset)
            yield _hit(
                examination,
                run,
                tuple(judged),
                max(growth.values()),
                squashed if squashed and squashed.has(Trait.SQUASHES) else onset,
            )


def _depends_on_optimizer(examination: Examination) -> bool:
    limits, ends = examination.thresholds, (layer for run in examination.runs for layer in run.layers[:-1][-1:])
    return any(limits.vanishing <= examination.levels[layer].ratio < limits.vanishing_sgd for layer in ends)


def _is_output(layer: Op, examination: Examination) -> bool:
    activation = activation_after(layer)
    return activation is not None and activation.has(Trait.SQUASHES) and examination.is_returned(activation)


def _hit(examination: Examination, run: Run, layers: tuple[Op, ...], ratio: float, onset: Op) -> Hit:
    levels, vanishes = examination.levels, ratio < 1
    blame: dict[Location | None, float] = defaultdict(float)
    steps = {}
    for before, layer in zip((None, *layers), layers):
        first = 1 if vanishes else levels[layer].first_gain
        step = levels[layer].ratio / (levels[before].ratio or 1) if before else first
        # Past these bounds float32 has nothing left to say.
        steps[layer] = (
            0.0
            if math.isnan(step) or (before and not 1e-12 < levels[before].ratio < 1e30)
            else math.log(min(max(step, 1e-12), 1e30))
        )
        blame[set_at(layer)] += -steps[layer] if vanishes else steps[layer]
    place = max(blame, key=blame.__getitem__)
    culprits = [layer for layer in layers if set_at(layer) == place]
    worst = sorted(culprits, key=steps.__getitem__)[len(culprits) // 2]
    activation = activation_after(worst) or next(filter(None, map(activation_after, layers)), None)
    measured = [step for step in steps.values() if step]
    each = math.exp(sum(measured) / max(len(measured), 1))
    effect = "halves the signal" if 0.4 < each < 0.6 else f"multiplies the signal's variance by {short(each)}"
    total = f"to {short(ratio)} of the first layer's" if vanishes else f"to {short(ratio)} times the input's"
    if math.isinf(ratio):
        total = "past what float32 can hold"
    advice = suited_init(worst if activation_after(worst) else layers[0])
    if vanishes and activation and activation.name == "sigmoid" and title_of(activation) == "sigmoid":
        advice = (
            "sigmoid passes at most a sixteenth of it, so use tanh or ReLU with the "
            "init that suits, or add normalization"
        )
    elif vanishes and activation and activation.name == "tanh" and "Xavier" in used_init(worst, examination):
        advice = "use xavier_uniform_(weight, gain=5 / 3)"
    return Hit(
        "error" if not 1e-8 < ratio < 1e6 else "warning",
        place,
        layers,
        f"{used_init(worst, examination)} {f'before {title_of(activation)} ' if activation else ''}{effect} at each of "
        f"{plural(len(layers), 'layer')}, so it {'vanishes' if vanishes else 'explodes'} {total}",
        advice,
        {"signal_ratio": ratio, "layers": len(layers), "per_layer": each},
        [other for other, share in blame.items() if share > 0.2 * blame[place]][:5],
        Redraw(vanishes),
        onset,
    )


RULE = Rule(
    "init-mismatch",
    check,
    needs={Evidence.WEIGHTS: always, Evidence.VALUES: always, Evidence.OPTIMIZER: _depends_on_optimizer},
    judges_init=True,
)
