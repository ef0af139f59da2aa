"""Activations that wait on the CPU for the backward pass."""

from unittest import mock

import pytest
import torch
from torch.autograd.graph import save_on_cpu


@pytest.mark.parametrize("device_type", ["mps", "cuda"], ids=["as transformers asks", "torch's default"])
def test_offloaded_activations_come_back_blocking(device_type):
    inputs = torch.arange(4.0, device="mps", requires_grad=True)
    move = mock.Mock(side_effect=torch.Tensor.to)
    with mock.patch.object(torch.Tensor, "to", lambda *args, **kwargs: move(*args, **kwargs)):
        with save_on_cpu(pin_memory=True, device_type=device_type):
            loss = inputs.square().sum()
        loss.backward()
    assert {call.kwargs["non_blocking"] for call in move.call_args_list} == {False}
    assert inputs.grad.tolist() == [0, 2, 4, 6]
