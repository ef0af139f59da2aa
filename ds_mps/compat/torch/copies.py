"""Non-blocking copies between the CPU and mps."""

from types import ModuleType

from ds_mps.patching import Group, entry_points

# What `device.dispatcher` needs in order to put a kernel in front of torch's.
OVERRIDE_USES = ["torch._C:_dispatch_library", "torch._C:_dynamo.eval_frame.set_code_exec_strategy"]

NON_BLOCKING = Group(
    "non-blocking-copies",
    "safe copies between the CPU and the GPU",
    needed_by=[entry_points.INIT_PROCESS_GROUP, entry_points.ACCELERATOR],
)


@NON_BLOCKING.on_import(
    "torch.mps",
    why="A non-blocking upload reads its source late, freed or changed, and a download arrives late.",
    remove_when="Non-blocking copies of unpinned memory behave on mps as they do on CUDA.",
    uses=OVERRIDE_USES,
)
def copy_kernel(module: ModuleType) -> None:
    from ds_mps.transfer import copy_kernel

    copy_kernel.install()
