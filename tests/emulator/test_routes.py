"""Where a Mac has a kernel of its own, autograd records that kernel, and keeps what a Mac keeps."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from ds_mps.emulator import attention, controls, operators

pytestmark = [pytest.mark.device, pytest.mark.emulator]

# These have an MPS kernel in torch's table, and none here.
NEVER_RECORDED = {
    # Called by other kernels, below autograd.
    *("_copy_from_and_resize", "_mps_convolution", "_mps_convolution_transpose"),
    *("mps_convolution_backward", "mps_convolution_transpose_backward"),
    # For inference alone.
    *("_convert_weight_to_int4pack", "_weight_int4pack_mm", "_scaled_dot_product_attention_math_for_mps"),
    *("_scaled_grouped_mm_v2", "_scaled_grouped_mm_v2.out"),
}


def test_every_kernel_in_torchs_table_is_a_kernel_here():
    def has_kernel(name):
        # An explicit composite is taken apart only below autograd, which so records the operator itself.
        keys = ("MPS", "CompositeExplicitAutograd")
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys)

    listed = set(operators.with_mps_kernels())
    assert {name for name in listed if not has_kernel(name)} == NEVER_RECORDED & listed


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def passes(module, inputs):
    inputs = inputs.clone().requires_grad_()
    output = module(inputs)
    output = output[0] if isinstance(output, tuple) else output
    output.square().sum().backward()
    return [x.detach().cpu() for x in (output, inputs.grad, *(p.grad for p in module.parameters()))]


@pytest.mark.parametrize(
    ("make", "shape", "backward"),
    [
        (lambda: nn.Linear(6, 4), (2, 3, 6), "linear_backward"),
        (lambda: nn.Linear(6, 4, bias=False), (6,), "linear_backward"),
        (lambda: nn.Linear(6, 4), (0, 6), "linear_backward"),
        (lambda: nn.MaxPool2d(2), (2, 3, 6, 6), "max_pool2d_backward"),
        (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (3, 7, 6), "max_pool2d_backward"),
        (nn.SiLU, (5,), "silu_backward"),
        (nn.Mish, (5,), "mish_backward"),
        (lambda: nn.RMSNorm(6), (2, 6), "pow"),
        (lambda: nn.Conv2d(3, 2, 3), (2, 3, 6, 6), "convolution_backward"),
        (lambda: nn.LSTM(6, 4, 2, bidirectional=True, batch_first=True), (2, 3, 6), "lstm_mps_backward"),
        (lambda: nn.LSTM(6, 4, proj_size=2), (3, 2, 6), "linear_backward"),
    ],
)
def test_a_macs_operators_give_the_cpus_gradients(make, shape, backward):
    torch.manual_seed(0)
    module, inputs = make(), torch.randn(shape)
    on_mps = copy.deepcopy(module).to("mps")
    with Operators() as operators_run:
        actual = passes(on_mps, inputs.to("mps"))
    assert backward in operators_run.seen
    torch.testing.assert_close(actual, passes(module, inputs))


@pytest.mark.parametrize(("device", "keeps_input"), [("cpu", False), ("mps", True)])
def test_a_frozen_linear_layer_keeps_its_input_only_on_mps(device, keeps_input):
    inputs, kept = torch.ones(5, 6, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        functional.linear(inputs, torch.ones(4, 6, device=device))
    assert ((5, 6) in kept) == keeps_input


def test_rms_norm_is_one_kernel_only_without_a_gradient():
    norm, inputs = nn.RMSNorm(6), torch.randn(2, 6)
    expected = norm(inputs)
    with torch.no_grad(), Operators() as operators_run:
        actual = norm.to("mps")(inputs.to("mps"))
    assert "_fused_rms_norm" in operators_run.seen
    torch.testing.assert_close(actual.cpu(), expected)


def test_an_lstms_backward_pass_repeats_its_dropout():
    torch.manual_seed(0)
    lstm = nn.LSTM(6, 4, 2, dropout=0.5).to("mps")
    inputs, direction = (torch.randn(3, 2, 6).to("mps") for _ in range(2))

    def total(x):
        torch.manual_seed(1)
        return lstm(x)[0].sum()

    slope = (total(inputs + 0.01 * direction) - total(inputs - 0.01 * direction)) / 0.02
    (gradient,) = torch.autograd.grad(total(inputs.requires_grad_()), inputs)
    # The difference's own error is the step squared, and fp32's rounding over the step.
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), abs=2e-4)


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_attention_of_2_16_is_torchs_fused_operator(monkeypatch, masking):
    monkeypatch.setattr(attention, "RELEASE", (2, 16))
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 8)

    def gradients(attend, device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        mask = torch.ones(5, 7, dtype=torch.bool, device=device).tril(-1) if masking == "mask" else None
        output = attend(*leaves, mask, is_causal=masking == "causal", scale=0.3, enable_gqa=True)
        found = torch.autograd.grad(output.square().sum(), leaves)
        return output.grad_fn.name(), [x.cpu() for x in found]

    node, actual = gradients(attention._route, "mps")
    assert node == "ScaledDotProductEfficientAttentionBackward0"
    torch.testing.assert_close(actual, gradients(functional.scaled_dot_product_attention, "cpu")[1])


def test_svd_works_whether_or_not_the_release_has_a_kernel():
    matrix = torch.randn(4, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fall back to run on the CPU")
        left, values, right = torch.linalg.svd(matrix.to("mps"), full_matrices=False)
        out = [torch.empty(0, device="mps") for _ in range(3)]
        torch.linalg.svd(matrix.to("mps"), out=out)
    assert left.is_mps and values.is_mps and right.is_mps
    torch.testing.assert_close((left * values @ right).cpu(), matrix)
    torch.testing.assert_close(out[1].cpu(), torch.linalg.svdvals(matrix))


@pytest.mark.filterwarnings("ignore:.*fall back to run on the CPU")
def test_an_embedding_is_renormalised_on_the_cpu():
    table, rows = torch.full((3, 4), 2.0, device="mps"), torch.tensor([1], device="mps")
    before = controls.counters()["bytes_to_host"]
    functional.embedding(rows, table, max_norm=1.0)
    assert controls.counters()["bytes_to_host"] - before >= table.nbytes
    torch.testing.assert_close(table.norm(dim=1).cpu(), torch.tensor([4.0, 1.0, 4.0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_16_bit_product_is_rounded_once(dtype):
    """Sums of small integers are exact in fp32, and these are too large for either 16-bit type to hold."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (
        torch.randint(8, shape, generator=generator) for shape in [(3, 600), (500, 600), (500,)]
    )
    exact = inputs @ weight.T
    inputs, weight, bias_on_mps = (each.to("mps", dtype) for each in (inputs, weight, bias))
    assert torch.equal((inputs @ weight.T).cpu(), exact.to(dtype))
    assert torch.equal(torch.addmm(bias_on_mps, inputs, weight.T).cpu(), (exact + bias).to(dtype))
    assert torch.equal(
        torch.nn.functional.linear(inputs, weight, bias_on_mps).cpu(), (exact + bias).to(dtype)
    )
    with pytest.raises(RuntimeError, match="same dtype"):
        inputs @ weight.T.float()
