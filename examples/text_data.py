"""Text and pretrained models for the examples."""

import codecs
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def read_text(path: Path | None) -> str:
    """The file's text, or by default the English of Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give --data the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"Cannot read {path}: byte {error.start} is not UTF-8. Save the file as UTF-8.")
    if "\0" in text:
        sys.exit(f"Cannot read {path}: it holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    if not text.strip():
        sys.exit(f"{path} is empty, so there is nothing to train on. Give --data a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def load_pretrained(name: str):
    """The tokenizer and the model, in float32 and on the CPU."""
    try:
        return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}\n"
            "Check the name and your connection to huggingface.co, or give --model a local folder."
        )


def token_blocks(tokenizer, text: str, length: int) -> torch.Tensor:
    """The text as rows of `length` tokens."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < length:
        sys.exit(
            f"The text has {len(tokens)} tokens, and a sample takes {length}. Add text or lower --length."
        )
    return tokens[: len(tokens) // length * length].view(-1, length)
