"""Train a language model for a few steps, and print its losses and the process's memory as JSON.

Usage: python peak_memory.py CONFIG MODEL STEPS
"""

import json
import resource
import sys

import deepspeed
import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

MODELS = {
    "gpt2": GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "llama": LlamaConfig(
        vocab_size=8000, hidden_size=768, intermediate_size=2048, num_hidden_layers=14, num_attention_heads=12
    ),
}


def main(config, name, steps):
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = (GPT2LMHeadModel if name == "gpt2" else LlamaForCausalLM)(MODELS[name])
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    tokens = torch.randint(8000, (4, 8), generator=torch.Generator().manual_seed(0)).to("mps")
    losses, resident = [], []
    for _ in range(int(steps)):
        loss = engine(tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        resident.append(psutil.Process().memory_info().rss)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = [parameter.ds_numel for parameter in model.parameters()]
    result = {"parameters": sum(sizes), "largest": max(sizes), "losses": losses, "peak": peak}
    print("RESULT", json.dumps(result | {"resident": resident}))


if __name__ == "__main__":
    main(*sys.argv[1:])
