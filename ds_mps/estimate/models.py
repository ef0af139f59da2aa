"""The size of a model, from a parameter count, a folder or a hub name. No weights are loaded."""

import json
import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ds_mps.errors import ConfigError

_COUNT = re.compile(r"(-?\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmbt]?)")
_EXAMPLES = (
    "a count such as 7B or 350M, a folder with a config.json, or a hub name such as openai-community/gpt2"
)


class ModelSize(NamedTuple):
    parameters: int
    largest_tensor: int
    lora_parameters: int  # for each unit of LoRA's rank, with an adapter on every linear layer but the head
    guessed: bool = False  # whether the last two come from the proportions of a typical transformer


def size_of(model: str) -> ModelSize:
    text = model.strip().lower()
    count = _COUNT.fullmatch(re.sub(r",(?=\d{3}(?!\d))", "", text))
    path = Path(model).expanduser()
    if text and path.is_file() and path.name == "config.json":
        path = path.parent
    if text and (path / "config.json").is_file():
        return _from_config(str(path))
    if text and path.is_dir() and (files := sorted(path.glob("*.safetensors"))):
        return _from_safetensors(files)
    if count:
        return _from_count(float(count[1].replace("_", "")) * 1000 ** " kmbt".index(count[2] or " "), model)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ConfigError(f"{model!r} is not a model. Give {_EXAMPLES}.")
    return _from_config(model)


def _from_count(count: float, text: str) -> ModelSize:
    if count < 1000:
        raise ConfigError(f"{text!r} is too few parameters for a model. For billions, add a B, as in 7B.")
    # A typical decoder has width / 128 layers of 12 * width^2 weights, and 32,000 embeddings.
    width = (count * 128 / 12) ** (1 / 3)
    lora = 18 * width * width / 128
    return ModelSize(round(count), round(min(32_000 * width, count / 3)), round(lora), guessed=True)


def _from_safetensors(files: list[Path]) -> ModelSize:
    shapes: dict[str, list[int]] = {}
    for path in files:
        try:
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(min(length, 10**8)))
            shapes |= {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}
        except (OSError, ValueError, struct.error, KeyError, TypeError, AttributeError):
            raise ConfigError(f"{path} is not a whole safetensors file. Download it again.") from None
    sizes = [math.prod(shape) for shape in shapes.values()]
    linear = [
        shape for name, shape in shapes.items() if len(shape) == 2 and not re.search("embed|head", name)
    ]
    return ModelSize(sum(sizes), max(sizes, default=0), sum(map(sum, linear)))


def _from_config(name: str) -> ModelSize:
    try:
        import transformers
    except ImportError:
        raise ConfigError(
            f"Reading the model {name} takes transformers. Run `pip install transformers`, or give a "
            "parameter count such as 7B."
        ) from None
    import torch

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, architecture, None) for architecture in config.architectures or [])
        model_class = next(filter(None, named), None)
        with torch.device("meta"):
            model = model_class(config) if model_class else transformers.AutoModel.from_config(config)
    except Exception as error:  # The hub client and each architecture have errors of their own.
        if files := sorted(Path(name).glob("*.safetensors")):
            return _from_safetensors(files)
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(f"Cannot read the model {name}: {reason}. Give {_EXAMPLES}.") from None
    return of_module(model)


def of_module(model: Any) -> ModelSize:
    sizes = [parameter.numel() for parameter in model.parameters()]  # A tied weight comes once.
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    linear = [
        module
        for module in model.modules()
        if module is not head and any(base.__name__ in ("Linear", "Conv1D") for base in type(module).__mro__)
    ]
    return ModelSize(sum(sizes), max(sizes), sum(sum(module.weight.shape) for module in linear))
