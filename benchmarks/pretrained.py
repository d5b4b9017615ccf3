"""The peak memory of `from_pretrained` with an `EncodeConfig`, and of opening what it saved.

Each load runs in a process of its own. Its peak is the growth of the resident set until every
tensor of the model has been read once. That counts the pages of mapped files, which the system can
take back; "heap" leaves them out, and is sampled every millisecond. The bound is the encoded model
plus three of its largest dense tensors. It needs Linux, and downloads about 620 MB once.
"""

from __future__ import annotations

import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import timing
import torch
import transformers as tf
from timing import apart, resident
from torch import nn

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8
from subclasskit.hf import EncodeConfig

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MIB = 2**20
ALL = [nn.Linear, nn.Embedding]


def sample_heap(done: threading.Event) -> int:
    before = most = resident("RssAnon")
    while not done.wait(0.001):
        most = max(most, resident("RssAnon"))
    return most - before


def read(tensor: torch.Tensor) -> None:
    if sk.layers(tensor):
        for field in sk.tensors_in(sk.fields_of(tensor)):
            read(field)
    else:
        tensor.flatten()[::64].max()


def load(source: str, dtype: torch.dtype, encoding: tuple | None) -> Any:
    options = {"quantization_config": EncodeConfig(*encoding)} if encoding else {}
    model = tf.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)
    for param in model.parameters():
        read(param.detach())
    return model


def measure(
    source: str, dtype: torch.dtype, encoding: tuple | None, tiny: str, save_to: str | None
) -> tuple[int, int, int, int]:
    """The two peaks, the size of the model and that of its largest dense tensor."""
    # The code that a load runs is paged in first, by a model of no size.
    load(tiny, dtype, encoding)
    before, done = resident("VmRSS"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        heap = pool.submit(sample_heap, done)
        try:
            model = load(source, dtype, encoding)
        finally:
            done.set()
    peak = resident("VmHWM") - before
    if save_to:
        model.save_pretrained(save_to, max_shard_size="50MB")
    largest = max(param.numel() * param.element_size() for param in model.parameters())
    return peak, heap.result(), sk.summary(model).stored_bytes, largest


def save_llama(folder: str, width: int, layers: int, dtype: torch.dtype) -> None:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = tf.LlamaConfig(vocab_size=2 * width, num_attention_heads=2, **sizes)
    tf.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)


def main() -> None:
    timing.parse_arguments()
    if timing.device().type != "cpu" or sys.platform != "linux":
        print("This measures the host's memory, on Linux, with the model on the CPU.")
        return
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    print(timing.machine(), f"transformers {tf.__version__}", sep=", ")
    print(f"{'MiB':48}{'peak':>7}{'heap':>7}{'model':>7}{'bound':>7}  peak over bound")
    with tempfile.TemporaryDirectory() as folder:
        tiny, deep, saved = (f"{folder}/{name}" for name in ("tiny", "deep", "saved"))
        apart(save_llama, tiny, 32, 1, torch.bfloat16)
        # Its largest tensor is small, which makes the bound tight.
        apart(save_llama, deep, 1024, 12, torch.bfloat16)
        full, half = torch.float32, torch.bfloat16
        for label, source, dtype, encoding, save_to in [
            ("SmolLM2 in float32, not encoded", SMOL, full, None, None),
            ("SmolLM2 in float32, Int4", SMOL, full, (Int4,), None),
            ("SmolLM2 in float32, Int4 with the embedding", SMOL, full, (Int4, ALL), saved),
            ("The same from its saved shards", saved, full, None, None),
            ("SmolLM2 in bfloat16, Int8 with the embedding", SMOL, half, (Int8, ALL), None),
            ("SmolLM2 in bfloat16, Int4 with the embedding", SMOL, half, (Int4, ALL), None),
            ("SmolLM2 in bfloat16, NF4 with the embedding", SMOL, half, (NF4, ALL), None),
            ("SmolLM2 in bfloat16, MXFP8 with the embedding", SMOL, half, (MXFP8, ALL), None),
            ("distilgpt2 in float32, Int8", GPT2, full, (Int8,), None),
            ("A 12 x 1024 Llama in bfloat16, Int4", deep, half, (Int4,), None),
            ("The same in float32, from the bfloat16 file", deep, full, (Int4,), None),
        ]:
            peak, heap, size, largest = apart(measure, source, dtype, encoding, tiny, save_to)
            bound = size + 3 * largest
            line = f"{label:48}{peak / MIB:7.0f}{heap / MIB:7.0f}{size / MIB:7.0f}"
            if encoding or source == saved:
                line += f"{bound / MIB:7.0f}  {peak / bound:.2f}x, {timing.verdict(peak < bound)}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
