"""What stands on the collectives, each against one process on the CPU."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ds_mps import parallel
from tests.support import processes, training


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(model, accumulation=1, device="mps", steps=6):
    optimizer, losses = sgd(model.parameters()), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(0.0)
        for index, (inputs, labels) in enumerate(training.micro_batches(step, accumulation), 1):
            with model.no_sync() if index < accumulation else contextlib.nullcontext():
                loss = model(inputs.to(device), labels.to(device)) / accumulation
                loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
    return training.mean_over_ranks(losses)


def weights(module):
    whole = {name: getattr(value, "full_tensor", value.clone)() for name, value in module.named_parameters()}
    return {name: value.detach().cpu() for name, value in whole.items()}


class WithUnusedLayer(training.Classifier):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(3, 3)


def ddp_training(variant):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model = training.make_model(WithUnusedLayer if variant == "unused" else training.Classifier).to("mps")
    with torch.no_grad():
        model.layers[0].bias += dist.get_rank()  # DDP must start every rank from rank 0's weights.
    ddp = DistributedDataParallel(
        model,
        device_ids=[dist.get_rank()],
        output_device=dist.get_rank(),
        find_unused_parameters=variant == "unused",
    )
    if variant == "fp16 hook":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    losses = train(
        ddp, accumulation=2 if variant == "no_sync" else 1, device="cpu" if variant == "cpu inputs" else "mps"
    )
    return losses, weights(model)


@pytest.mark.needs_patches("ddp-device")
@pytest.mark.parametrize("variant", ["plain", "cpu inputs", "unused", "no_sync", "fp16 hook"])
def test_ddp(ranks, staging, variant):
    model_class = WithUnusedLayer if variant == "unused" else training.Classifier
    expected = training.plain_training(make_optimizer=sgd, model_class=model_class)
    for actual in ranks(2).run(ddp_training, variant, env=staging):
        # The hook rounds gradients to fp16, which keeps 11 bits.
        training.assert_same_training(actual, expected, 2**-11 if variant == "fp16 hook" else 1e-5)


class OneLayer(training.Classifier):
    """Its gradient has rank 4 at most, since the rows of a softmax's gradient sum to zero."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Linear(training.FEATURES, training.CLASSES)


def power_sgd_training():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    model = training.make_model(OneLayer).to("mps")
    ddp = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0.5)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    losses = train(ddp)
    assert state.p_memory_dict, "nothing was compressed"
    return losses, weights(model)


def test_ddp_with_power_sgd(ranks, staging):
    # At the gradient's own rank the approximation is exact, but for the rounding of its orthogonalisation.
    for actual in ranks(2).run(power_sgd_training, env=staging):
        training.assert_same_training(
            actual, training.plain_training(make_optimizer=sgd, model_class=OneLayer), 1e-4
        )


def join_with_uneven_inputs():
    model = training.make_model().to("mps")
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ddp.join():
        for step in range(2 + 2 * dist.get_rank()):
            optimizer.zero_grad()
            ddp(*training.micro_batches(step)[0]).backward()
            optimizer.step()
    return weights(model)


def test_ddp_join(ranks, staging):
    model = training.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        inputs, labels = training.global_batch(step)
        # A rank that has run out adds zeros to the mean.
        (model(inputs, labels) if step < 2 else model(inputs[12:], labels[12:]) / 2).backward()
        optimizer.step()
    for actual in ranks(2).run(join_with_uneven_inputs, env=staging):
        torch.testing.assert_close(actual, weights(model), rtol=0, atol=1e-5)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            fully_shard(layer)
    return fully_shard(model)


def fsdp_training():
    model = sharded(training.make_model())
    return train(model), weights(model)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_fsdp2(ranks, staging, size):
    for actual in ranks(size).run(fsdp_training, env=staging):
        training.assert_same_training(actual, training.plain_training(make_optimizer=sgd))


def memory_freed_by_reshard():
    layer = sharded(nn.Sequential(nn.Linear(1000, 1000, bias=False)))[0]
    layer.unshard()
    gathered = torch.mps.current_allocated_memory()
    layer.reshard()
    return gathered - torch.mps.current_allocated_memory()


@pytest.mark.needs_patches("device-mesh", "fsdp2-copies")
def test_fsdp2_frees_memory_on_reshard(ranks):
    assert all(freed >= 4_000_000 for freed in ranks(2).run(memory_freed_by_reshard))


def checkpoint_round_trip(folder):
    import torch.distributed.checkpoint as dcp

    model = sharded(training.make_model())
    train(model)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    fresh = sharded(training.make_model())
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder)
    fresh.load_state_dict(state)
    return weights(fresh)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(ranks, staging, tmp_path):
    import torch.distributed.checkpoint as dcp

    expected = training.plain_training(make_optimizer=sgd)[1]
    loaded = ranks(2).run(checkpoint_round_trip, tmp_path, env=staging)
    dcp.load(on_cpu := training.make_model().state_dict(), checkpoint_id=tmp_path)
    for actual in [*loaded, dict(on_cpu)]:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def mlp_and_inputs():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4)), torch.randn(5, 6)


def through(model, inputs):
    """The output and the gradient of the inputs."""
    inputs = inputs.clone().requires_grad_()
    output = model(inputs)
    output.square().sum().backward()
    return output.detach().cpu(), inputs.grad.cpu()


def split_with_dtensor(whole):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh("mps", (dist.get_world_size(),))
    model = parallelize_module(whole, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model, lambda: [model[index].weight.grad.to_local() for index in (0, 2)]


def split_with_our_regions(whole):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, second = (
        nn.Parameter(whole[i].weight.detach().chunk(ranks, dim)[rank]) for i, dim in ((0, 0), (2, 1))
    )

    def model(inputs):
        hidden = parallel.copy_to_model_parallel_region(inputs) @ first.T
        hidden = torch.tanh(parallel.gather_from_model_parallel_region(hidden) + whole[0].bias)
        partial = parallel.scatter_to_model_parallel_region(hidden) @ second.T
        return parallel.reduce_from_model_parallel_region(partial) + whole[2].bias

    return model, lambda: [first.grad, second.grad]


def split_with_fairscale(whole):
    from fairscale.nn.model_parallel import initialize, layers

    rank, ranks = dist.get_rank(), dist.get_world_size()
    if not initialize.model_parallel_is_initialized():
        initialize.initialize_model_parallel(ranks)
    first = layers.ColumnParallelLinear(6, 12, gather_output=True).to("mps")
    second = layers.RowParallelLinear(12, 4).to("mps")
    first.load_state_dict({name: value.chunk(ranks)[rank] for name, value in whole[0].state_dict().items()})
    second.load_state_dict({"weight": whole[2].weight.chunk(ranks, 1)[rank], "bias": whole[2].bias})
    return nn.Sequential(first, nn.Tanh(), second), lambda: [first.weight.grad, second.weight.grad]


def compare_split_mlp(split):
    whole, inputs = mlp_and_inputs()
    model, gradients = split(copy.deepcopy(whole).to("mps"))
    torch.testing.assert_close(through(model, inputs.to("mps")), through(whole, inputs), rtol=0, atol=1e-5)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    expected = [whole[0].weight.grad.chunk(ranks, 0)[rank], whole[2].weight.grad.chunk(ranks, 1)[rank]]
    torch.testing.assert_close([gradient.cpu() for gradient in gradients()], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("split", [split_with_dtensor, split_with_our_regions, split_with_fairscale])
def test_tensor_parallelism(ranks, staging, split):
    ranks(2).run(compare_split_mlp, split, env=staging)


def regions_at_the_edges():
    tensor = torch.ones(2, 3, device="mps")
    if dist.get_world_size() == 1:
        assert all(getattr(parallel, name)(tensor) is tensor for name in parallel.__all__)
    else:
        with pytest.raises(ValueError, match=r"shape \(2, 3\) among 2 ranks"):
            parallel.scatter_to_model_parallel_region(tensor)


@pytest.mark.parametrize("size", [1, 2])
def test_regions_are_free_alone_and_refuse_sizes_that_do_not_divide(ranks, size):
    ranks(size).run(regions_at_the_edges)


@pytest.mark.slow
def test_the_tensor_parallel_example():
    script = processes.ROOT / "examples/tensor_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script]
    rows = [line.split() for line in processes.run(command).stdout.splitlines() if line.startswith("loss")]
    assert len(rows) == 5 and all(float(row[1]) == pytest.approx(float(row[5]), abs=1e-5) for row in rows)


def differentiable_collectives():
    import torch.distributed.nn.functional as functional

    rank = dist.get_rank()
    tensor = torch.full((2,), rank + 1.0, device="mps", requires_grad=True)
    shares = functional.reduce_scatter(torch.empty(2, device="mps"), [tensor, tensor * 2])
    outputs = [
        functional.all_reduce(tensor),
        *functional.all_gather(tensor),
        functional.broadcast(tensor, 1),
        shares,
    ]
    torch.stack(outputs).sum().backward()
    return [output[0].item() for output in outputs], tensor.grad.tolist()


def test_torch_distributed_nn(ranks, staging):
    # Gradients: 2 from all_reduce, 2 from all_gather, 3 from reduce_scatter, and 2 more at the root.
    expected = [([3, 1, 2, 2, 3], [7, 7]), ([3, 1, 2, 2, 6], [9, 9])]
    assert ranks(2).run(differentiable_collectives, env=staging) == expected


def functional_collectives(generation, compiled):
    import torch.distributed._functional_collectives  # It defines the legacy operators.

    ops, name = getattr(torch.ops, generation), dist.group.WORLD.group_name
    legacy = generation == "c10d_functional"
    group, sized = ((("", [0, 1], 2),) * 2) if legacy else ((name,), (2, name))

    def program(x):
        pending = [
            ops.broadcast(x, 1, *group),
            ops.all_reduce(x, "avg", *group),
            ops.all_gather_into_tensor(x, *sized),
            ops.reduce_scatter_tensor(x, "sum", *sized),
            *ops.all_reduce_coalesced([x, x + 1], "max", *group),
            *ops.all_gather_into_tensor_coalesced([x, x[:1]], *sized),
            *ops.reduce_scatter_tensor_coalesced([x, x * 2], "sum", *sized),
            ops.all_to_all_single(x, [1, 1], [1, 1], *group),
        ]
        return [ops.wait_tensor(tensor) + 0 for tensor in pending]

    torch.compiler.reset()
    run = torch.compile(program, fullgraph=True, backend="aot_eager") if compiled else program
    return [result.tolist() for result in run(torch.tensor([1.0, 2.0], device="mps") + 10 * dist.get_rank())]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("generation", ["_c10d_functional", "c10d_functional"])
def test_functional_collectives(ranks, staging, generation, compiled):
    for rank, actual in enumerate(ranks(2).run(functional_collectives, generation, compiled, env=staging)):
        whole, share = [1, 2, 11, 12], 12 + 2 * rank
        swapped = [1 + rank, 11 + rank]
        assert actual == [
            [11, 12],
            [6, 7],
            whole,
            [share],
            [11, 12],
            [12, 13],
            whole,
            [1, 11],
            [share],
            [2 * share],
            swapped,
        ]
