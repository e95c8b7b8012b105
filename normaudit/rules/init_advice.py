"""Words for the init that a layer has, and for the one that would suit it."""

from __future__ import annotations

from normaudit.probe.examination import Examination
from normaudit.probe.inits import suited_code
from normaudit.probe.weights import init_name
from normaudit.trace.activations import activation_after
from normaudit.trace.graph import Op
from normaudit.trace.queries import weights_of


def used_init(layer: Op, examination: Examination) -> str:
    return init_name(layer, examination.weights(weights_of(layer)[0]))


def suited_init(layer: Op) -> str:
    code = suited_code(layer, weights_of(layer)[0], activation_after(layer))
    return "use " + code.format(w="weight").removeprefix("nn.init.")


def smaller_branches(blocks: int) -> str:
    return f"start each branch's last layer at zero, scale the branches by 1/sqrt({blocks}), or normalize them"
