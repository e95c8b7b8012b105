"""A user's own kernel: compiled on a GPU, and in Triton's interpreter on any machine."""

import json

import pytest
import torch
from programs import SMALL_BATCH

TRITON = """
import triton
import triton.language as tl

@triton.jit
def swish(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x * tl.sigmoid(x), mask=at < count)

class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda
        x, y = x.contiguous(), torch.empty_like(x)
        swish[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
"""


@pytest.mark.parametrize(
    ("check", "interpreted"),
    [("pass", "1"), *(pytest.param(check, "0", marks=pytest.mark.cuda) for check in ("assert x.is_cuda", "pass"))],
)
def test_a_layer_written_in_triton(repo, check, interpreted):
    pytest.importorskip("triton")
    model = SMALL_BATCH.replace("self.conv(x)", "Swish.apply(self.conv(x))")
    repo.write("model.py", TRITON.replace("assert x.is_cuda", check) + model)
    done = repo.run("profile", "model.py", "--format", "json", "--no-timing", TRITON_INTERPRET=interpreted)
    assert done.returncode == 0, done.stderr
    profiled = json.loads(done.stdout)
    assert [row["op"] for row in profiled["rows"]][1:4] == ["conv2d", "triton_kernel", "batch_norm"]
    assert [finding["rule"] for finding in profiled["findings"]] == ["bn-small-batch"] and not profiled["unchecked"]
    done = repo.run("fix", "model.py", "--write", TRITON_INTERPRET=interpreted)
    assert done.returncode == 0 and "GroupNorm" in repo.read("model.py"), done.stdout + done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel would run")
def test_without_a_gpu_the_kernel_is_named_as_the_cause(repo):
    pytest.importorskip("triton")
    model = SMALL_BATCH.replace("self.conv(x)", "Swish.apply(self.conv(x))")
    repo.write("model.py", TRITON.replace("assert x.is_cuda", "pass") + model)
    reason = repo.scan("model.py").model("Net")["reason"]
    assert "Triton" in reason and "--input" not in reason
