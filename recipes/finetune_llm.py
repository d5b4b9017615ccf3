"""Load SmolLM2-135M-Instruct in 4 bits, fine-tune it with Trainer, save it, and open it elsewhere.

`EncodeConfig` has transformers encode each matrix as it is read, so the dense model never exists.
A second wrapper puts low-rank factors over some of the matrices, and `sk.expose` hands those to
Trainer. `save_pretrained` stores the fields of both, and another process gets the same logits.

Rounding to 4 bits with no calibration costs so small a model much of its accuracy; `Int8` costs
almost none. A few steps on Python's reference manual show that it learns, and no more. Peak memory
is what loading adds to a new process, with the pages of the checkpoint that it has mapped.

It downloads about 270 MB on its first run, and needs Linux or macOS.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.utils import logging

import subclasskit as sk
from subclasskit.formats import Int4
from subclasskit.hf import EncodeConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, STEPS, TOKENS, NEW_TOKENS = 8, 8, 128, 16
QUESTION = "What is a Python object?"

if not sys.stderr.isatty():
    logging.disable_progress_bar()


@sk.tensor(name="finetune_llm.LoRA")  # a file finds the class by this name, in any script
class LoRA:
    base: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def materialize(self):
        return self.base + self.left @ self.right

    @classmethod
    def over(cls, base):
        """Starts out equal to `base`."""
        (rows, columns), like = base.shape, {"dtype": base.dtype, "device": base.device}
        right = torch.randn(RANK, columns, **like) / columns**0.5
        return cls(base, torch.zeros(rows, RANK, **like), right)


@LoRA.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    if not isinstance(weight, LoRA):
        return NotImplemented
    return F.linear(input, weight.base, bias) + F.linear(F.linear(input, weight.right), weight.left)


def load_dense():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def load_encoded():
    config = EncodeConfig(Int4, where=[nn.Linear, nn.Embedding])
    return AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, quantization_config=config
    )


def fine_tune(model, rows, folder):
    sk.wrap(model.requires_grad_(False), LoRA.over, where=["*q_proj.weight", "*v_proj.weight"])
    sk.expose(model, fields=["left", "right"])
    options = {"max_steps": STEPS, "save_steps": STEPS // 2, "learning_rate": 4e-3}
    options |= {"per_device_train_batch_size": 1, "use_cpu": True, "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=data)
    trainer.train()
    print(f"Trainer changed {trainer.get_num_trainable_parameters():,} numbers.")
    return sk.unexpose(model).eval()


@torch.no_grad()
def losses(model, ids):
    return F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(label, load, args, held_out, threads):
    """Returns a line of the table, the loss on each held-out token, and the model's answer."""
    torch.set_num_threads(threads)
    before = peak_bytes()
    model = load(*args)
    peak, size = peak_bytes() - before, sk.summary(model).stored_bytes
    found = losses(model, torch.tensor(held_out))

    tokenizer, chat = AutoTokenizer.from_pretrained(MODEL), [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    times = []

    def clock(ids, scores):
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    answer = model.generate(**prompt, **lengths, logits_processor=[clock])[0, -NEW_TOKENS:]
    # The median leaves out the step that builds kernels.
    speed = 1 / statistics.median(after - before for before, after in pairwise(times))
    line = f"{label:22}{size / 2**20:10.0f}{peak / 2**20:10.0f}{found.mean().exp():12.2f}"
    return f"{line}{speed:10.1f}", found.tolist(), tokenizer.decode(answer)


def in_a_new_process(*args):
    # The server imports transformers once, and each process is forked from it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer", "transformers.models.llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, *args, torch.get_num_threads()).result()


def load_saved(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def main():
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def tokens(topic, count):
        return tokenizer(
            " ".join(topics[topic].split()), truncation=True, max_length=count
        ).input_ids

    rows = torch.tensor(tokens("types", STEPS * TOKENS)).split(TOKENS)
    held_out = tokens("objects", 2 * TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        model = fine_tune(load_encoded(), rows, f"{folder}/checkpoints")
        model.save_pretrained(f"{folder}/tuned", max_shard_size="50MB")
        print(f"{'':22}{'size, MiB':>10}{'peak, MiB':>10}{'perplexity':>12}{'tokens/s':>10}")
        for label, load, *args in [
            ("float32", load_dense),
            ("Int4", load_encoded),
            ("tuned and reopened", load_saved, f"{folder}/tuned"),
        ]:
            line, reopened, answer = in_a_new_process(label, load, args, held_out)
            print(line)
    print(f"It writes: {answer!r}")

    tuned = losses(model, torch.tensor(held_out))
    torch.testing.assert_close(torch.tensor(reopened), tuned, rtol=0, atol=0)
    plain = losses(model.dequantize(), torch.tensor(held_out))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=1e-3)
    print("The reopened model has the same losses bit for bit, and they match plain torch.")


if __name__ == "__main__":
    main()
