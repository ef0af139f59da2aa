"""Every shipped config, and every other way to start ranks, against one plain PyTorch process."""

import json
import sys

import pytest
import torch

from integration.huggingface import loop
from integration.huggingface.launching import CONFIGS, launch, launch_on_two_machines
from tests.support import training
from tests.support.network import Network
from tests.support.processes import free_port, run

slow = pytest.mark.slow
# Accelerate leaves clipping to DeepSpeed, which has to be told beforehand.
CLIPPING = f"--gradient_clipping={loop.CLIP}"
FSDP1 = "--use_fsdp --fsdp_sync_module_states=false --fsdp_cpu_ram_efficient_loading=false"
EXCHANGED = {
    1: {"padded": [1], "mean": 1, "broadcast": 1, "parts": [["a", "b", "c"]]},
    2: {"padded": [1, 0, 2, 2], "mean": 1.5, "broadcast": 2, "parts": [["a", "b"], ["c"]]},
}
CUDA_CONFIG = (
    "\ufeffcompute_environment: LOCAL_MACHINE\r\ndebug: false\r\ndistributed_type: MULTI_GPU\r\n"
    "downcast_bf16: 'no'\r\nenable_cpu_affinity: true\r\ngpu_ids: all\r\nmachine_rank: 0\r\n\r\n"
    "main_training_function: main\r\nmixed_precision: 'no'\r\nnum_machines: 1\r\nnum_processes: 2\r\n"
    "rdzv_backend: static\r\nsame_network: true\r\ntpu_env: []\r\nuse_cpu: false\r\n"
)


def plain_weights(order):
    """One process on the CPU, taking the samples in the same order, a whole global batch at a time."""
    model = training.make_model()
    optimizer = loop.make_optimizer(model)
    norms = []
    for ids in torch.tensor(order).split(training.GLOBAL_BATCH):
        optimizer.zero_grad()
        model(*loop.dataset()[ids][1:]).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), loop.CLIP))
        optimizer.step()
    assert min(norms) < loop.CLIP < max(norms), "clipping every step would hide a gradient of the wrong scale"
    return dict(model.state_dict())


def check(folder, ranks, kind, device="mps:0"):
    reports = [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]
    assert [report["state"] for report in reports] == [(device, rank, ranks, kind) for rank in range(ranks)]

    orders = []
    for epoch in range(loop.EPOCHS):
        batches = torch.tensor([report["epochs"][epoch] for report in reports])
        orders.append(batches.transpose(0, 1).flatten().tolist())
        assert sorted(orders[-1]) == list(range(len(loop.dataset())))
    assert orders[0] != orders[1]
    # fp32 and SGD: only the order of sums differs, by about 1e-7 a step.
    expected = plain_weights([sample for order in orders for sample in order])
    torch.testing.assert_close(reports[0]["weights"], expected, rtol=0, atol=1e-5)
    print(
        "largest difference:",
        max((reports[0]["weights"][name] - expected[name]).abs().max() for name in expected),
    )

    for report in reports:
        assert report["exchanged"] == {**EXCHANGED[ranks], "evaluated": list(range(loop.EVALUATION_SAMPLES))}
        torch.testing.assert_close(report["resumed"], report["continued"], rtol=0, atol=0)


ON_ONE_MAC = [
    ("one-mac", 1, "NO"),
    ("data-parallel", 2, "MULTI_GPU"),
    ("zero2", 2, "DEEPSPEED"),
    ("zero3", 2, "DEEPSPEED"),
    ("fsdp2", 2, "FSDP"),
]


def test_every_shipped_config_has_a_test():
    assert {path.stem for path in CONFIGS.iterdir()} == {name for name, *_ in ON_ONE_MAC} | {"two-macs"}


def marked(name, ranks, kind):
    return pytest.param(name, ranks, kind, marks=[pytest.mark.fsdp2] * (name == "fsdp2"))


@pytest.mark.parametrize(("name", "ranks", "kind"), [marked(*case) for case in ON_ONE_MAC])
def test_config_as_shipped(tmp_path, name, ranks, kind):
    result = launch(tmp_path, f"--config_file={CONFIGS / name}.yaml", CLIPPING, loop.__file__, tmp_path)
    check(tmp_path, ranks, kind)
    assert result.stdout.count("[ds_mps] active on mps:0") == 1


def test_two_macs_config(tmp_path):
    launch_on_two_machines(tmp_path, f"--config_file={CONFIGS}/two-macs.yaml", loop.__file__, tmp_path)
    check(tmp_path, 2, "MULTI_GPU")


@slow
@pytest.mark.parametrize(
    ("name", "ranks", "kind"),
    [
        ("one-mac", 2, "MULTI_GPU"),
        ("two-macs", 1, "MULTI_GPU"),
        *[marked(name, 1, kind) for name, _, kind in ON_ONE_MAC[1:]],
    ],
)
def test_config_with_the_other_rank_count(tmp_path, name, ranks, kind):
    flags = [f"--config_file={CONFIGS / name}.yaml", f"--num_processes={ranks}", "--num_machines=1", CLIPPING]
    launch(tmp_path, *flags, loop.__file__, tmp_path)
    check(tmp_path, ranks, kind)


@slow
@pytest.mark.parametrize(
    ("flags", "ranks", "kind", "device"),
    [
        ("", 1, "NO", "mps:0"),
        ("--cpu", 1, "NO", "cpu"),
        ("--num_processes=2", 2, "MULTI_GPU", "mps:0"),
        ("--multi_gpu --num_processes=2 --gpu_ids=0,1", 2, "MULTI_GPU", "mps:0"),
        ("--use_deepspeed", 1, "DEEPSPEED", "mps:0"),
        ("--use_deepspeed --zero_stage=1 --num_processes=2", 2, "DEEPSPEED", "mps:0"),
        pytest.param(
            "--use_fsdp --fsdp_version=2 --num_processes=2", 2, "FSDP", "mps:0", marks=pytest.mark.fsdp2
        ),
        (f"{FSDP1} --num_processes=2", 2, "FSDP", "mps:0"),
    ],
)
def test_flags_alone(tmp_path, flags, ranks, kind, device):
    launch(tmp_path, *flags.split(), CLIPPING, loop.__file__, tmp_path)
    check(tmp_path, ranks, kind, device)


@slow
def test_deepspeed_json_with_auto_values(tmp_path):
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    config = {
        **dict.fromkeys([*batch, "gradient_clipping"], "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": "auto"},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    flags = [
        "--use_deepspeed",
        "--deepspeed_config_file=ds.json",
        "--zero_stage=2",
        "--num_processes=2",
        CLIPPING,
    ]
    launch(tmp_path, *flags, loop.__file__, tmp_path)
    check(tmp_path, 2, "DEEPSPEED")


@slow
def test_zero3_on_two_machines_needs_no_hostfile(tmp_path):
    flags = ["--use_deepspeed", "--zero_stage=3", "--zero3_save_16bit_model=true", CLIPPING]
    launch_on_two_machines(
        tmp_path, f"--config_file={CONFIGS}/two-macs.yaml", *flags, loop.__file__, tmp_path
    )
    check(tmp_path, 2, "DEEPSPEED")


@slow
def test_two_macs_config_finds_the_link(tmp_path):
    with Network() as network:
        flags = [f"--config_file={CONFIGS}/two-macs.yaml", loop.__file__, tmp_path]
        launch_on_two_machines(tmp_path, *flags, network=network)
    check(tmp_path, 2, "MULTI_GPU")


@slow
def test_config_copied_from_a_cuda_machine(tmp_path):
    (tmp_path / "cuda.yaml").write_bytes(CUDA_CONFIG.encode())
    launch(tmp_path, "--config_file=cuda.yaml", loop.__file__, tmp_path)
    check(tmp_path, 2, "MULTI_GPU")


@slow
def test_launcher_run_as_a_module(tmp_path):
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    launch(tmp_path, "--num_processes=2", loop.__file__, tmp_path, command=command)
    check(tmp_path, 2, "MULTI_GPU")


@slow
@pytest.mark.parametrize("launcher", [["torchrun", "--nproc_per_node=2"], ["deepspeed", "--num_gpus=2"]])
def test_other_launchers(tmp_path, launcher):
    run([*launcher, f"--master_port={free_port()}", loop.__file__, tmp_path], cwd=tmp_path)
    check(tmp_path, 2, "MULTI_GPU")


@slow
def test_deepspeed_with_no_launcher(tmp_path):
    env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_GRADIENT_CLIPPING": loop.CLIP}
    run([sys.executable, loop.__file__, tmp_path], cwd=tmp_path, env=env)
    check(tmp_path, 1, "DEEPSPEED")
