"""Tiled attention as a plain function, against torch's math path in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ds_mps.ops.attention import layouts, masks, tiles
from ds_mps.ops.attention.dispatch import AttentionCall
from ds_mps.ops.attention.tiled import TILE_BYTES, is_covered, tiled_attention, tiled_attention_on
from tests.support.low_memory import spy_on

pytestmark = pytest.mark.device


def math_path(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def with_gradients(function, inputs, grad):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    grads = torch.autograd.grad(output, inputs, grad.to(output.dtype).to(output.device))
    return [x.detach().cpu().double() for x in (output, *grads)]


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys, size, value_size = (draw(st.integers(1, most)) for most in (20, 20, 8, 8))
    # Models pass transposed views.
    query = torch.randn(batch, queries, key_heads * group, size).transpose(1, 2)
    key, value = torch.randn(batch, key_heads, keys, size), torch.randn(batch, key_heads, keys, value_size)
    kind = draw(st.sampled_from(["none", "causal", "boolean", "infinite", "lowest"]))
    mask = None
    if kind not in ("none", "causal"):
        full = (batch, key_heads * group, queries, keys)[draw(st.integers(0, 2)) :]
        shape = [draw(st.sampled_from([length, 1])) for length in full]
        mask = (torch.rand(shape) < 0.6) & (torch.rand(*shape[:-1], 1) < 0.8)  # Some rows see no key.
        if kind != "boolean":
            mask = torch.randn(shape).masked_fill(
                ~mask, -torch.inf if kind == "infinite" else torch.finfo().min
            )
        mask = mask.expand(full) if draw(st.booleans()) else mask
    return AttentionCall(
        query, key, value, mask, 0.0, kind == "causal", draw(st.sampled_from([None, 0.3])), True
    )


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(calls(), st.sampled_from([1, 200, 1000, 4000, 10**6]), st.booleans())
def test_outputs_and_gradients_are_those_of_the_math_path(call, tile_bytes, learns_mask):
    mask, grad = call.attn_mask, torch.randn(*call.query.shape[:-1], call.value.shape[-1])
    assert is_covered(call)
    on_device = None if mask is None else masks.compact(mask).to("mps")
    on_device = None if mask is None else on_device[(0,) * (4 - mask.dim())].expand(mask.shape)

    def ours(query, key, value, mask=on_device):
        return tiled_attention(AttentionCall(query, key, value, mask, *call[4:]), tile_bytes=tile_bytes)

    def theirs(query, key, value, mask=mask):
        return math_path(query, key, value, mask, 0.0, call.is_causal, scale=call.scale, enable_gqa=True)

    learned = 4 if learns_mask and mask is not None and mask.is_floating_point() else 3
    actual = with_gradients(ours, [*(x.to("mps") for x in call[:3]), on_device][:learned], grad)
    expected = with_gradients(theirs, [x.double() for x in call[:learned]], grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_are_rounded_only_once(dtype):
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(2, 2, 40, 8).to(dtype) for _ in range(4))
    actual = with_gradients(
        lambda *inputs: tiled_attention(AttentionCall(*inputs, is_causal=True), tile_bytes=500),
        [x.to("mps") for x in inputs],
        grad,
    )
    expected = with_gradients(lambda *x: math_path(*x, is_causal=True), [x.double() for x in inputs], grad)
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


def test_no_product_sums_as_many_terms_as_an_m1_gets_wrong():
    torch.manual_seed(0)
    query, grad = torch.randn(2, 1, 1, 16, 16)
    key, value = torch.randn(2, 1, 1, 40_000, 16)
    with spy_on(torch, "bmm") as products:
        actual = with_gradients(
            lambda *inputs: tiled_attention(AttentionCall(*inputs)),
            [x.to("mps") for x in (query, key, value)],
            grad,
        )
    assert max(call.args[0].shape[-1] for call in products.call_args_list) < 32_767
    expected = with_gradients(math_path, [x.double() for x in (query, key, value)], grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_causal", [False, True])
def test_with_dropout_the_gradients_are_those_of_the_forward_pass(is_causal):
    torch.manual_seed(0)
    query, key, value, grad = (torch.randn(2, 3, 24, 24) for _ in range(4))

    def dropped(*inputs):
        torch.mps.manual_seed(1)
        output = tiled_attention(AttentionCall(*inputs, None, 0.25, is_causal), tile_bytes=500)
        torch.rand(5, device="mps")  # Later layers draw too.
        return output

    # With an identity matrix for values, the output is the weights that were kept.
    kept = dropped(query.to("mps"), key.to("mps"), torch.eye(24).repeat(2, 3, 1, 1).to("mps")).cpu() != 0
    state_after_forward = torch.mps.get_rng_state()
    actual = with_gradients(dropped, [x.to("mps") for x in (query, key, value)], grad)
    assert torch.equal(torch.mps.get_rng_state(), state_after_forward)

    def by_hand(query, key, value):
        weights = math_path(query, key, torch.eye(24).double().expand(2, 3, 24, 24), is_causal=is_causal)
        return (weights * kept / 0.75) @ value

    expected = with_gradients(by_hand, [x.double() for x in (query, key, value)], grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    # 1,800 draws or more: five standard deviations are 0.05.
    assert kept[..., torch.ones(24, 24).tril().bool()].float().mean() == pytest.approx(0.75, abs=0.05)
    assert not torch.equal(kept[0, 0], kept[1, 2])


def test_second_derivatives_are_right():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 9, 4) for _ in range(3)]

    def penalty(attend):
        def function(*inputs):
            return torch.autograd.grad(attend(*inputs).square().sum(), inputs[1], create_graph=True)[0]

        return function

    ours = penalty(lambda *x: tiled_attention(AttentionCall(*x, is_causal=True), tile_bytes=100))
    theirs = penalty(lambda *x: math_path(*x, is_causal=True))
    actual = with_gradients(ours, [x.to("mps") for x in inputs], inputs[0])
    expected = with_gradients(theirs, [x.double() for x in inputs], inputs[0])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("length", [1024, 1600, 2047])
@pytest.mark.parametrize(("is_causal", "most"), [(True, 0.75), (False, 1.2)], ids=["causal", "mask"])
def test_floating_point_work(length, is_causal, most):
    def work(attend):
        inputs = [torch.ones(1, 32, length, 8, device="meta", requires_grad=True) for _ in range(3)]
        mask = None if is_causal else torch.ones(length, length, dtype=torch.bool, device="meta")
        with FlopCounterMode(display=False) as counter:
            attend(*inputs, mask, 0.0, is_causal).sum().backward()
        return counter.get_total_flops()

    assert 0.5 < work(lambda *args: tiled_attention(AttentionCall(*args))) / work(math_path) <= most


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_it_can_be_traced_on_other_devices(device, dropout_p):
    with FakeTensorMode() if device == "cpu" else torch.device("meta"), spy_on(tiles, "backward") as backward:
        query = torch.empty(1, 2, 4096, 8, requires_grad=True)
        mask = torch.empty(4096, 4096, dtype=torch.bool)
        with tiled_attention_on(device):
            F.scaled_dot_product_attention(query, query, query, mask, dropout_p).sum().backward()
        F.scaled_dot_product_attention(query, query, query, mask, dropout_p).sum().backward()
    assert backward.call_count == 1
    assert query.grad.shape == query.shape


def test_documents_after_a_shared_prefix_skip_each_other():
    torch.manual_seed(0)
    document = (torch.arange(203) + 7) // 30
    mask = ((document[:, None] == document) | (document == 0)).tril()
    *inputs, grad = (torch.randn(2, 2, 203, 8) for _ in range(4))
    with FlopCounterMode(display=False) as counter:
        actual = with_gradients(
            lambda *x: tiled_attention(AttentionCall(*x, mask.to("mps")), tile_bytes=2**14),
            [x.to("mps") for x in inputs],
            grad,
        )
    expected = with_gradients(lambda *x: math_path(*x, mask), [x.double() for x in inputs], grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    seven_whole_products = 7 * 2 * grad.numel() * 203
    assert 0 < counter.get_total_flops() < 0.4 * seven_whole_products


@pytest.mark.parametrize(("queries", "most_mib"), [(2048, 32), (8192, 128), (32768, 128)])
def test_tiles_grow_with_the_call_up_to_a_limit(queries, most_mib):
    sizes = layouts.Sizes(1, 8, 4, queries, queries, TILE_BYTES)
    ((_, bands),) = layouts.plan(sizes, layouts.without_mask(sizes, is_causal=True))
    scores = max(x.key_heads * sizes.group * (x.rows.stop - x.rows.start) * x.width for x in bands)
    assert 4 * scores == most_mib * 2**20
