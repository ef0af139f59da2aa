"""The "ds_mps" backend. Most tests stand in for inductor, so that each outcome happens on any machine."""

import copy

import pytest
import torch
import torch._inductor.compile_fx

from ds_mps.errors import ConfigError
from ds_mps.integrations.torch.compile_backend import backend

pytestmark = pytest.mark.device

effects = []


@torch.library.custom_op("ds_mps_test::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    effects.append(1)
    return x.clone()


noisy.register_fake(torch.empty_like)


class Model(torch.nn.Module):
    """Changes a buffer, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(5, 3)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return (torch.nn.functional.dropout(self.layer(x).tanh(), 0.5) * self.calls).square().sum()


class Inductor:
    """Runs graphs as they are, except for those that `faults` names: 0 is the forward, 1 the backward."""

    def __init__(self):
        self.faults, self.runs = {}, []

    def __call__(self, graph, inputs, config_patches):
        number = len(self.runs)
        self.runs.append(0)
        fault = self.faults.get(number)
        if fault == "compile":
            graph.graph.output_node().args = ((),)  # The real one leaves the graph half edited too.
            graph.recompile()
            raise SyntaxError("no such Metal type")

        def run(*args):
            self.runs[number] += 1
            outputs = graph(*args)
            if fault == "run":
                raise RuntimeError("pipeline state missing")
            if fault == "result":
                return [out * 1.01 if out is not None and out.is_floating_point() else out for out in outputs]
            return outputs

        return run


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def inductor(monkeypatch):
    stand_in = Inductor()
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", stand_in)
    return stand_in


def assert_trains_as_uncompiled(device="mps", batches=(4, 4, 4), **options):
    torch.manual_seed(0)
    plain = Model().to(device)
    compiled = copy.deepcopy(plain)
    compiled.compile(backend="ds_mps", **options)
    results = []
    for model in (compiled, plain):
        torch.manual_seed(1)
        losses = []
        for batch in batches:
            losses.append(model(torch.randn(batch, 5).to(device)))
            losses[-1].backward()
        results.append([losses, model.calls, [p.grad for p in model.parameters()]])
    torch.testing.assert_close(*results)


def test_a_working_inductor_is_used_in_both_directions(inductor, warnings_given):
    assert_trains_as_uncompiled()
    assert (inductor.runs, warnings_given()) == ([3, 3], [])


@pytest.mark.parametrize("graphs", [[0], [1], [0, 1]], ids=["forward", "backward", "both"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("compile", "no such Metal type"), ("run", "pipeline state missing"), ("result", "different results")],
)
def test_a_failing_inductor_gives_right_results_and_one_warning(
    inductor, graphs, fault, reason, warnings_given
):
    inductor.faults = dict.fromkeys(graphs, fault)
    assert_trains_as_uncompiled()
    [warning] = warnings_given()
    assert "aot_eager" in warning and reason in warning
    assert [runs == 3 for runs in inductor.runs] == [number not in graphs for number in (0, 1)]


def test_an_operator_with_outside_effects_runs_once(inductor, warnings_given):
    effects.clear()
    result = torch.compile(lambda x: noisy(x) + 1, backend="ds_mps")(torch.ones(2, device="mps"))
    assert (result.tolist(), effects, inductor.runs) == ([2, 2], [1], [])
    assert "ds_mps_test::noisy" in warnings_given()[0]


def test_a_mutated_view_is_changed_once(inductor, warnings_given):
    base = torch.zeros(2, 4, device="mps")
    torch.compile(lambda x: x.add_(1).sum(), backend="ds_mps")(base[:, 1::2])
    assert (base.tolist(), inductor.runs, warnings_given()) == ([[0, 1, 0, 1]] * 2, [1], [])


def test_a_graph_that_holds_a_constant_goes_to_inductor(inductor, warnings_given):
    scaled = torch.compile(lambda x: x * torch.tensor([1.0, 2.0], device=x.device), backend="ds_mps")
    result = scaled(torch.full((2,), 3.0, device="mps"))
    assert (result.tolist(), inductor.runs, warnings_given()) == ([3, 6], [1], [])


def test_the_real_inductor_on_mps_gives_right_results(warnings_given):
    assert_trains_as_uncompiled()
    assert len(warnings_given()) <= 1  # The emulator cannot compile inductor's Metal; a Mac may.


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_real_inductor_is_kept_where_it_works(dynamic, warnings_given):
    assert_trains_as_uncompiled("cpu", batches=(4, 7, 9) if dynamic else (4, 4), dynamic=dynamic)
    assert warnings_given() == []


def test_a_mistyped_option_is_an_error():
    with pytest.raises(ConfigError, match="max_autotone"):
        backend(None, [], options={"max-autotone": True})
