"""Residual streams that no norm holds in check, and how much each grows."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass

from normaudit.probe.statistics import Stats
from normaudit.trace.graph import Op
from normaudit.trace.norms import rescales
from normaudit.trace.queries import Block, is_weightless, upstream


@dataclass(frozen=True)
class Stream:
    blocks: list[Block]
    steps: list[float]  # what each block multiplies the mean square by
    growth: float  # from first to last, less what the activations between the blocks take back

    @property
    def ends(self) -> list[Op]:
        """The last layer of each branch."""
        return [next(op for op in reversed(block.branch_ops) if op.weight) for block in self.blocks]


def streams(blocks: list[Block], stats: Callable[[Op], Stats | None]) -> list[Stream]:
    chains: dict[object, list[Block]] = {}
    for block in blocks:
        if not any(map(rescales, (*block.branch_ops, *block.shortcut_ops))):
            previous = None if rescales(block.fork) else _block_before(block.fork, chains)
            chains[block.output] = [*chains.pop(previous, []), block]
    return [_measured(chain, stats) for chain in chains.values()]


def _measured(chain: list[Block], stats: Callable[[Op], Stats | None]) -> Stream:
    sizes = [(stats(block.shortcut), stats(block.output)) for block in chain]
    steps = [b.mean_square / a.mean_square for a, b in sizes if a and b and 0 < a.mean_square < math.inf]
    steps = [step if math.isfinite(step) else 1e6 for step in steps]
    first, last = sizes[0][0], sizes[-1][1]
    is_known = first and last and first.mean_square and math.isfinite(last.mean_square)
    return Stream(
        chain, steps, last.mean_square / first.mean_square if first and last and is_known else math.prod(steps)
    )


def _block_before(fork: Op, outputs: Container[object]) -> Op | None:
    """The earlier block's output, across activations, pooling and a downsampling layer or two."""

    def between(op: Op) -> bool:
        return op not in outputs and not rescales(op) and (is_weightless(op) or fork.index - op.index < 12)

    return fork if fork in outputs else next((op for op in upstream(fork, between) if op in outputs), None)
