import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from normaudit.findings import Evidence, Location
from normaudit.probe.examination import Examination
from normaudit.probe.weights import set_at
from normaudit.remedies import Redraw
from normaudit.rules.blame import with_true_cause
from normaudit.rules.init_advice import suited_init, used_init
from normaudit.rules.rule import Hit, Rule, always, plural, short
from normaudit.trace.activations import activation_after, sine_after, title_of
from normaudit.trace.graph import Op
from normaudit.trace.queries import upstream
from normaudit.trace.table import Trait

_FADING = 1e-2  # from here on, dead units are a symptom
_RESTORED = 1e-2
_HIGH_FREQUENCY, _COORDINATES = 10, 4
_FEW_RADIANS, _MANY_RADIANS = 1.5, 6


def check(examination: Examination) -> Iterator[Hit]:
    limits, levels = examination.thresholds, examination.levels
    vanishing = limits.vanishing_sgd if examination.setup.optimizer.value == "SGD" else limits.vanishing
    yield from _sine_layers(examination)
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
            yield _blamed(examination, _hit(examination, hidden, ratio, onset), hidden[-1], "it vanishes")
        elif len(judged) > 1 and not max(growth.values()) <= limits.exploding:
            onset = next(layer for layer in judged if not growth[layer] <= limits.exploding)
            squashed = activation_after(onset)
            peak = max(judged, key=lambda layer: growth[layer] if growth[layer] >= 0 else math.inf)
            rising = tuple(judged[: max(judged.index(peak), 1) + 1])
            hit = _hit(
                examination, rising, growth[peak], squashed if squashed and squashed.has(Trait.SQUASHES) else onset
            )
            yield _blamed(examination, replace(hit, ops=judged), peak, "it explodes")


def _blamed(examination: Examination, hit: Hit, end: Op, symptom: str) -> Hit:
    def distance(run: Examination, layer: Op) -> float:
        level = run.levels[layer]
        return abs(math.log(min(max(level.ratio * level.first_gain, 1e-30), 1e30)))

    return with_true_cause(
        examination, hit, end, symptom, lambda again, op: distance(again, op) < distance(examination, end) / 2
    )


def _sine_layers(examination: Examination) -> Iterator[Hit]:
    """A sine bounds its output, so what matters is how many periods its input spans."""
    sines = {op: sine for op in examination.trace.layers if op not in examination.unjudged and (sine := sine_after(op))}
    for layer, sine in sines.items() if len(sines) > 1 else ():
        stats, inputs = examination.stats(sine.op.source), examination.stats(layer.source)
        if not (stats and inputs and inputs.signal > 0):
            continue
        spread, is_first = math.sqrt(stats.signal), not any(op.weight for op in upstream(layer))
        if is_first and sine.frequency >= _HIGH_FREQUENCY and layer.source.units <= _COORDINATES:
            spread /= math.sqrt(3 * inputs.signal)  # as for coordinates between -1 and 1
            effect = (
                "spans less than a period, so it can fit only the coarsest detail" if spread < _FEW_RADIANS else None
            )
        else:
            effect = "is noise, and so are the gradients" if spread > _MANY_RADIANS and not is_first else None
        if effect:
            cause = (
                f"{used_init(layer, examination)} gives this sine inputs of size {short(spread)}: its output {effect}"
            )
            place, evidence = set_at(layer), {"input_rms": spread}
            yield Hit(
                "warning", place, [layer], cause, suited_init(layer), evidence, [sine.op.location], Redraw(), layer
            )


def _depends_on_optimizer(examination: Examination) -> bool:
    limits, ends = examination.thresholds, (layer for run in examination.runs for layer in run.layers[:-1][-1:])
    return any(limits.vanishing <= examination.levels[layer].ratio < limits.vanishing_sgd for layer in ends)


def _is_output(layer: Op, examination: Examination) -> bool:
    activation = activation_after(layer)
    return activation is not None and activation.has(Trait.SQUASHES) and examination.is_returned(activation)


def _hit(examination: Examination, layers: tuple[Op, ...], ratio: float, onset: Op) -> Hit:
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
    init = used_init(worst, examination)
    before_what = f"before {title_of(activation)} " if activation else ""
    advice = suited_init(worst if activation_after(worst) else layers[0])
    if vanishes and activation and activation.name == "sigmoid" and title_of(activation) == "sigmoid":
        init, before_what = "sigmoid", f"after {init} "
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
        f"{init} {before_what}{effect} at each of "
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
