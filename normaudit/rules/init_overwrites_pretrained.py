from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule, always
from normaudit.trace.graph import Op
from normaudit.trace.origins import Init, init_of
from normaudit.trace.queries import weights_of


def check(examination: Examination) -> Iterator[Hit]:
    if examination.subject.is_trained or not examination.subject.usage.is_first_phase:
        return
    inits = {op: init for op in examination.trace.layers for w in weights_of(op)[:1] if (init := init_of(w.value))}
    by_load: dict[object, list[Op]] = {}
    for layer, init in inits.items():
        if load := _load_of(init) or _load_of(init.replaced):
            by_load.setdefault(load.loaded_by or load.site, []).append(layer)
    for layers in by_load.values():
        redrawn = [layer for layer in layers if not _load_of(inits[layer]) and _is_asked_for(inits[layer])]
        # A new head, a new stem and the top few blocks are redrawn on purpose.
        if 2 * len(redrawn) > len(layers) and layers[0] in redrawn:
            new, old = inits[redrawn[0]], inits[redrawn[0]].replaced
            loaded = (old.loaded_by or old.site) if old else None
            place = new.site or loaded
            yield Hit(
                "error",
                place.location if place else None,
                redrawn,
                f"an init draws {len(redrawn)} of {len(layers)} loaded layers anew, so their weights are lost",
                "initialise only the new layers, or load the weights afterwards",
                {"layers": len(redrawn)},
                [loaded.location if loaded else None, *(site.location for site in new.callers)],
            )


def _load_of(init: Init | None) -> Init | None:
    return init if init and (init.pretrained or init.loaded_by) else None


def _is_asked_for(init: Init) -> bool:
    """A library's own init knows which of its layers were loaded, though a dry run's does not."""
    return init.site is not None or init.scheme == "default"


RULE = Rule("init-overwrites-pretrained", check, needs={Evidence.WEIGHTS: always}, holds_for_parts=True)
