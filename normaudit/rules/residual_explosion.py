import math
from collections.abc import Container, Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.probe.weights import set_at
from normaudit.remedies import ScaleBranches
from normaudit.rules.rule import Hit, Rule, always, short
from normaudit.trace.graph import Op
from normaudit.trace.norms import rescales
from normaudit.trace.queries import Block, is_weightless, upstream

_MIN_BLOCKS = 3


def check(examination: Examination) -> Iterator[Hit]:
    for chain in _streams(examination):
        sizes = [(examination.stats(block.shortcut), examination.stats(block.output)) for block in chain]
        steps = [
            after.mean_square / before.mean_square
            for before, after in sizes
            if before and after and 0 < before.mean_square < math.inf
        ]
        growth = math.prod(step if math.isfinite(step) else 1e6 for step in steps)
        if len(steps) < _MIN_BLOCKS or growth <= examination.thresholds.residual_growth:
            continue
        first, last = examination.stats(chain[0].shortcut), examination.stats(chain[-1].output)
        if first and last and last.mean_square < examination.thresholds.residual_growth * first.mean_square:
            continue  # the activations between the blocks take it back
        if first and last and math.isfinite(last.mean_square):
            growth = last.mean_square / first.mean_square
        ends = [next(op for op in reversed(block.branch_ops) if op.weight) for block in chain]
        yield Hit(
            "error" if growth > 1e4 else "warning",
            set_at(ends[0]),
            ends,
            f"each of {len(chain)} unnormalized residual blocks multiplies the stream's mean square by about "
            f"{short(growth ** (1 / len(steps)))}, {short(growth)} in all",
            f"start each branch's last layer at zero, scale the branches by 1/sqrt({len(chain)}), or normalize them",
            {"growth": growth, "blocks": len(chain)},
            [chain[0].output.location],
            ScaleBranches(),
            onset=chain[0].output,
        )


def _streams(examination: Examination) -> list[list[Block]]:
    """Runs of blocks with no norm in their branches or between them."""
    chains: dict[object, list[Block]] = {}
    for block in examination.blocks:
        if block.output in examination.unjudged or any(map(rescales, (*block.branch_ops, *block.shortcut_ops))):
            continue
        previous = None if rescales(block.fork) else _block_before(block.fork, chains)
        chains[block.output] = chains.pop(previous, [])
        chains[block.output].append(block)
    return [chain for chain in chains.values() if len(chain) >= _MIN_BLOCKS]


def _block_before(fork: Op, outputs: Container[object]) -> Op | None:
    """The earlier block's output, across activations, pooling and a downsampling layer or two."""

    def between(op: Op) -> bool:
        return op not in outputs and not rescales(op) and (is_weightless(op) or fork.index - op.index < 12)

    return fork if fork in outputs else next((op for op in upstream(fork, between) if op in outputs), None)


RULE = Rule(
    "residual-explosion",
    check,
    needs={Evidence.WEIGHTS: always, Evidence.VALUES: always},
    judges_init=True,
    precedence=3,
)
