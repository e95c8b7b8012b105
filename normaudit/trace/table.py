"""The one table of what each torch function is. Rules ask it; none keeps a list of its own."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any


class Kind(Enum):
    INPUT = auto()
    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT = auto()
    MODEL = auto()  # a whole model's output, in the graph of a training step
    FACTORY = auto()  # makes a tensor; tensor arguments lend only shape and type
    RESHAPE = auto()  # same values, same order
    MOVE = auto()  # same values, picked or rearranged
    JOIN = auto()
    LINEAR = auto()
    CONV = auto()
    EMBEDDING = auto()
    PRODUCT = auto()  # a matrix product; it is LINEAR when one side is a weight
    DISTANCE = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    NORM = auto()
    ACTIVATION = auto()
    SOFTMAX = auto()
    DROPOUT = auto()
    POOL = auto()
    REDUCE = auto()
    ADD = auto()
    SCALE = auto()
    LOSS = auto()
    OTHER = auto()


class Trait(Enum):
    RECTIFIER = auto()  # exactly zero below a threshold
    FADES = auto()  # tends to zero below a threshold
    SQUASHES = auto()  # bounded on both sides
    GATE = auto()  # gives values between 0 and 1
    TAKES_LOGITS = auto()  # applies softmax or sigmoid to its input
    TAKES_PROBABILITIES = auto()
    CLASS_AXIS_1 = auto()
    CONTRASTS = auto()  # weighs each entry against the rest of its row
    STATISTIC = auto()
    SHUFFLES = auto()
    CAUSAL = auto()
    TRANSPOSED = auto()
    ELEMENTWISE = auto()
    FIRST_ONLY = auto()  # later tensor arguments lend only shape and type


@dataclass(frozen=True)
class Spec:
    name: str
    kind: Kind
    signature: tuple[str, ...] = ("input",)
    traits: frozenset[Trait] = frozenset()


TABLE: dict[str, Spec] = {}


def _define(names: str, kind: Kind, signature: str = "input", *traits: Trait) -> None:
    for name in names.split():
        TABLE[name] = Spec(name, kind, tuple(signature.split()), frozenset(traits))


_define(
    "empty zeros ones full rand randn randint arange linspace eye tensor empty_like zeros_like ones_like full_like "
    "rand_like randn_like randint_like new new_empty new_zeros new_ones new_full new_tensor",
    Kind.FACTORY,
)
_define("randperm", Kind.FACTORY, "n", Trait.SHUFFLES)
_define("view reshape flatten unflatten squeeze unsqueeze ravel", Kind.RESHAPE)
_define(
    "view_as reshape_as to type type_as contiguous clone detach data float double half bfloat16 cpu cuda "
    "requires_grad pin_memory as_subclass",
    Kind.RESHAPE,
    "input",
    Trait.FIRST_ONLY,
)
_define(
    "permute transpose t T mT swapaxes swapdims movedim moveaxis getitem narrow select chunk tensor_split "
    "unbind expand broadcast_to repeat tile repeat_interleave index_select gather roll flip unfold pixel_shuffle "
    "pixel_unshuffle channel_shuffle",
    Kind.MOVE,
)
_define("split", Kind.MOVE, "input sizes dim")
_define("expand_as", Kind.MOVE, "input", Trait.FIRST_ONLY)
_define("pad", Kind.MOVE, "input pad")
_define("_pack_padded_sequence", Kind.MOVE, "input lengths batch_first")
_define("_pad_packed_sequence", Kind.MOVE, "input batch_sizes batch_first")
_define("cat concat concatenate stack hstack vstack", Kind.JOIN, "tensors dim")
_define("linear", Kind.LINEAR, "input weight bias")
_define("conv1d conv2d conv3d", Kind.CONV, "input weight bias stride padding dilation groups")
_define(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.CONV,
    "input weight bias stride padding output_padding groups",
    Trait.TRANSPOSED,
)
_define("embedding", Kind.EMBEDDING, "input weight padding_idx")
_define("embedding_bag", Kind.EMBEDDING, "input weight")
_define("matmul mm bmm mv", Kind.PRODUCT, "input other")
_define("addmm baddbmm", Kind.PRODUCT, "bias input other")
_define("einsum", Kind.PRODUCT, "equation")
_define("cosine_similarity", Kind.DISTANCE, "input other dim")
_define("cdist", Kind.DISTANCE, "input other")
_define(
    "lstm gru rnn_tanh rnn_relu",
    Kind.RECURRENT,
    "input hx params has_biases num_layers dropout train bidirectional batch_first",
)
_define("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", Kind.RECURRENT, "input hx w_ih w_hh b_ih b_hh")
_define("scaled_dot_product_attention", Kind.ATTENTION, "query key value attn_mask dropout_p is_causal")
_define("batch_norm", Kind.NORM, "input running_mean running_var weight bias training momentum eps")
_define("instance_norm", Kind.NORM, "input running_mean running_var weight bias use_input_stats momentum eps")
_define("group_norm", Kind.NORM, "input num_groups weight bias eps")
_define("layer_norm", Kind.NORM, "input normalized_shape weight bias eps")
_define("rms_norm", Kind.NORM, "input normalized_shape weight eps")
_define("normalize", Kind.NORM, "input p dim eps")
_define("relu relu6", Kind.ACTIVATION, "input", Trait.RECTIFIER)
_define("gelu silu mish hardswish softplus", Kind.ACTIVATION, "input", Trait.FADES)
_define("leaky_relu", Kind.ACTIVATION, "input negative_slope")
_define("prelu", Kind.ACTIVATION, "input weight")
_define("elu selu celu rrelu glu", Kind.ACTIVATION)
_define("tanh softsign", Kind.ACTIVATION, "input", Trait.SQUASHES)
_define("hardtanh", Kind.ACTIVATION, "input min_val max_val", Trait.SQUASHES)
_define("sigmoid", Kind.ACTIVATION, "input", Trait.SQUASHES, Trait.GATE, Trait.TAKES_LOGITS)
_define("hardsigmoid", Kind.ACTIVATION, "input", Trait.SQUASHES, Trait.GATE)
_define("log_sigmoid", Kind.OTHER, "input", Trait.TAKES_LOGITS, Trait.CONTRASTS, Trait.ELEMENTWISE)
_define("softmax", Kind.SOFTMAX, "input dim", Trait.TAKES_LOGITS, Trait.GATE, Trait.CONTRASTS)
_define("log_softmax", Kind.SOFTMAX, "input dim", Trait.TAKES_LOGITS, Trait.CONTRASTS)
_define("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout", Kind.DROPOUT, "input p training")
for _rank in "123":
    _define(
        f"max_pool{_rank}d avg_pool{_rank}d lp_pool{_rank}d adaptive_avg_pool{_rank}d adaptive_max_pool{_rank}d "
        f"max_pool{_rank}d_with_indices",
        Kind.POOL,
    )
_define("interpolate", Kind.POOL)
_define("mean var std var_mean std_mean", Kind.REDUCE, "input dim", Trait.STATISTIC)
_define("sum max min amax amin prod argmax any all", Kind.REDUCE, "input dim")
_define("norm linalg_norm linalg_vector_norm", Kind.REDUCE, "input p dim")
_define("logsumexp", Kind.REDUCE, "input dim", Trait.CONTRASTS)
_define("add sub rsub", Kind.ADD, "input other", Trait.ELEMENTWISE)
_define("mul div", Kind.SCALE, "input other", Trait.ELEMENTWISE)
_define("exp", Kind.OTHER, "input", Trait.CONTRASTS, Trait.ELEMENTWISE)
_define("clamp", Kind.OTHER, "input min max", Trait.ELEMENTWISE)
_define(
    "sin log sqrt rsqrt pow square neg abs reciprocal masked_fill where fill_diagonal maximum addcmul lerp",
    Kind.OTHER,
    "input",
    Trait.ELEMENTWISE,
)
_define("tril triu cumsum", Kind.OTHER, "input", Trait.CAUSAL)
_define("cross_entropy", Kind.LOSS, "input target", Trait.TAKES_LOGITS, Trait.CONTRASTS, Trait.CLASS_AXIS_1)
_define("binary_cross_entropy_with_logits", Kind.LOSS, "input target", Trait.TAKES_LOGITS, Trait.CONTRASTS)
_define("multilabel_soft_margin_loss", Kind.LOSS, "input target", Trait.TAKES_LOGITS)
_define("nll_loss", Kind.LOSS, "input target", Trait.TAKES_PROBABILITIES, Trait.CLASS_AXIS_1)
_define("binary_cross_entropy ctc_loss kl_div", Kind.LOSS, "input target", Trait.TAKES_PROBABILITIES)
_define(
    "mse_loss l1_loss smooth_l1_loss huber_loss triplet_margin_loss triplet_margin_with_distance_loss "
    "cosine_embedding_loss margin_ranking_loss hinge_embedding_loss multi_margin_loss poisson_nll_loss "
    "gaussian_nll_loss",
    Kind.LOSS,
    "input target",
)

_SYNONYMS = {
    "radd": "add",
    "iadd": "add",
    "isub": "sub",
    "subtract": "sub",
    "rmul": "mul",
    "imul": "mul",
    "multiply": "mul",
    "truediv": "div",
    "itruediv": "div",
    "true_divide": "div",
    "divide": "div",
    "clip": "clamp",
    "clamp_min": "clamp",
    "special_expit": "sigmoid",
}
# torch.batch_norm and torch.instance_norm take their arguments in another order than torch.nn.functional.
_BUILTIN_SIGNATURES = {
    "batch_norm": "input weight bias running_mean running_var training momentum eps",
    "instance_norm": "input weight bias running_mean running_var use_input_stats momentum eps",
}


@lru_cache(maxsize=4096)
def identify(function: Callable[..., Any]) -> tuple[Spec, bool]:
    """What a function is, and whether it writes into its first argument."""
    raw = getattr(function, "__name__", type(function).__name__)
    if raw == "__get__":
        raw = getattr(getattr(function, "__self__", None), "__name__", "attribute")
    dunder = raw.startswith("__")
    in_place = raw in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__") or (
        raw.endswith("_") and not dunder and raw != "requires_grad_"
    )
    name = raw.strip("_") if dunder else raw.removesuffix("_")
    name = _SYNONYMS.get(name, name)
    if isinstance(function, types.BuiltinFunctionType) and name in _BUILTIN_SIGNATURES:
        return Spec(name, Kind.NORM, tuple(_BUILTIN_SIGNATURES[name].split())), False
    return TABLE.get(name) or Spec(name, Kind.OTHER), in_place


def refine(spec: Spec, argument: Callable[[str], Any]) -> Spec:
    """Some functions are ReLUs or not, depending on their bounds, and packed input shifts an RNN's arguments."""
    if spec.name == "hardtanh" and argument("min_val") == 0 and (argument("max_val") or 1) > 1:
        return TABLE["relu6"]
    if (
        spec.name == "clamp"
        and argument("max") is None
        and isinstance(low := argument("min"), int | float)
        and low == 0
    ):
        return TABLE["relu"]
    if spec.kind is Kind.RECURRENT and isinstance(argument("has_biases"), tuple):
        return replace(spec, signature=("input", "batch_sizes", *spec.signature[1:-1]))
    if spec.name == "leaky_relu" and argument("negative_slope") == 0:
        return TABLE["relu"]
    return spec
