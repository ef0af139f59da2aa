"""One small regression, trained by Lightning's Trainer, by Fabric and by plain PyTorch on the CPU."""

import contextlib
import importlib
import logging

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, GLOBAL_BATCH, ACCUMULATION = 2, 8, 2


def make_network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def make_loader(batch_size, shuffle=False):
    values = torch.randn(3 * GLOBAL_BATCH, 8, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(values[:, :6], values[:, 6:]), batch_size=batch_size, shuffle=shuffle)


def loss_of(network, batch):
    return nn.functional.mse_loss(network(batch[0]).float(), batch[1].float())


def weights_of(network):
    """Whole and on the CPU, however they are sharded."""
    parameters, gathered = list(network.parameters()), contextlib.nullcontext()
    if hasattr(parameters[0], "ds_id"):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(parameters)
    with gathered:
        assert {each.device.type for each in parameters} == {"mps"}
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in parameters]
        return torch.cat([each.detach().cpu().float().flatten() for each in whole])


def plain_weights(epochs=EPOCHS):
    network = make_network()
    optimizer = make_optimizer(network.parameters())
    for _ in range(epochs):
        for batch in make_loader(GLOBAL_BATCH):
            optimizer.zero_grad()
            loss_of(network, batch).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def shard(network, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (network[0], network):
        fully_shard(module, mesh=mesh["data_parallel"])
    return network


def make_strategy(package, name, precision, **for_fsdp2):
    strategies = importlib.import_module(f"{package}.strategies")
    if name == "fsdp2":
        return strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, **for_fsdp2)
    if precision == "16-mixed" and "deepspeed" in name:  # The default scale would skip the first steps.
        return strategies.DeepSpeedStrategy(stage=int(name[-1]), loss_scale=128)
    return name


@contextlib.contextmanager
def keeping_deepspeeds_log_level():
    """Lightning lowers it, and the shared ranks outlive a test."""
    logger = logging.getLogger("DeepSpeed")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@keeping_deepspeeds_log_level()
def with_trainer(package, strategy, folder, *, dropout=0.0, resume=False, precision="32-true", **options):
    """Saves after each epoch. With `resume`, it goes on from the first epoch's checkpoint."""
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = make_network(dropout)

        def configure_model(self):
            if strategy == "fsdp2":
                shard(self.network, self.device_mesh)

        def on_fit_start(self):
            torch.manual_seed(self.global_rank + 10 * resume)

        def training_step(self, batch):
            return loss_of(self.network, batch)

        def validation_step(self, batch):
            noise = torch.rand((), device=self.device)  # As in a variational model.
            self.log("loss", loss_of(self.network, batch) + noise, sync_dist=True)

        def on_train_end(self):
            self.result = weights_of(self.network)

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    trainer = lightning.Trainer(
        strategy=make_strategy(package, strategy, precision),
        precision=precision,
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATION,
        callbacks=lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        **QUIET,
        **options,
    )
    model, batch_size = Model(), GLOBAL_BATCH // ACCUMULATION // trainer.world_size
    loaders = [make_loader(batch_size, shuffle=True), make_loader(GLOBAL_BATCH)]
    if not dropout:  # For the reference's order. Lightning's own sampler always shuffles.
        data = loaders[0].dataset
        sampler = DistributedSampler(data, trainer.world_size, trainer.global_rank, shuffle=False)
        loaders[0] = DataLoader(data, batch_size, sampler=sampler)
    trainer.fit(model, *loaders, ckpt_path=f"{folder}/epoch=0.ckpt" if resume else None)
    return model.result


@keeping_deepspeeds_log_level()
def with_fabric(package, strategy, folder, *, dropout=0.0, resume=False, precision="32-true", **options):
    chosen = make_strategy(package, strategy, precision, parallelize_fn=shard)
    fabric = importlib.import_module(package).Fabric(strategy=chosen, precision=precision, **options)
    fabric.launch()
    network = make_network(dropout)
    if strategy == "fsdp2":  # Sharding replaces the parameters.
        model = fabric.setup_module(network)
        optimizer = fabric.setup_optimizers(make_optimizer(model.parameters()))
    else:
        model, optimizer = fabric.setup(network, make_optimizer(network.parameters()))
    loader = fabric.setup_dataloaders(make_loader(GLOBAL_BATCH // fabric.world_size))
    torch.manual_seed(fabric.global_rank + 10 * resume)
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if resume:
        fabric.load(f"{folder}/epoch=0.ckpt", state)
    for epoch in range(state["epoch"], EPOCHS):
        for batch in loader:
            fabric.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(f"{folder}/epoch={epoch}.ckpt", state | {"epoch": epoch + 1})
    return weights_of(network)


def train(package, *args, **options):
    return (with_fabric if "fabric" in package else with_trainer)(package, *args, **options)
