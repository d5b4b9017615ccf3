"""Worker processes that run the body of each test in this folder, as its ranks."""

import datetime
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

ROOT = Path(__file__).parents[2]
WORLD = 2
DEVICE = "cuda" if torch.cuda.device_count() >= 4 and dist.is_nccl_available() else "cpu"
SECONDS = 120
# Imported once, by the process that the ranks are forked from.
SLOW_IMPORTS = [
    "pytest",
    "torch._dynamo",
    *(f"torch._inductor.{name}" for name in ("compile_fx", "codegen.cpp", "codegen.wrapper")),
    *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "optim", "pipelining")),
    *(f"torch.distributed.tensor.{name}" for name in ("debug", "parallel")),
    "transformers.models.llama.modeling_llama",
]
LOOPBACK = {
    name: "lo0" if sys.platform == "darwin" else "lo"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
}


def _on(fixture, body):
    @functools.wraps(body)
    def test(**arguments):
        arguments.pop(fixture).run(body.__module__, body.__name__, arguments)

    own = inspect.signature(body).parameters.values()
    first = inspect.Parameter(fixture, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([first, *own])
    return test


# Each makes a test whose body runs on all the ranks. Its arguments are pickled.
on_two_ranks = functools.partial(_on, "ranks")
on_four_ranks = functools.partial(_on, "four_ranks")


class Ranks:
    """Starts the workers on first use, and again if a failure has left them out of step."""

    def __init__(self, folder, world):
        self.folder, self.world, self.starts, self.timeouts, self.workers = folder, world, 0, 0, []

    def run(self, *case):
        if self.timeouts >= 2:
            pytest.fail("not run: the ranks have hung twice", pytrace=False)
        if not self.workers:
            self._start()
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}
        for pipe in waiting:
            pipe.send(case)
        started, failures = time.monotonic(), []
        deadline = started + SECONDS
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 5)
        self.timeouts += time.monotonic() > started + SECONDS
        failures += [f"rank {rank} did not finish" for rank in waiting.values()]
        apart = 0 < len(failures) < self.world
        if waiting or apart or not all(p.is_alive() for p, _ in self.workers):
            self.stop()
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def _start(self):
        self.starts += 1
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            store = self.folder / f"store{self.starts}"
            arguments = rank, self.world, store, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []


def _serve(rank, world, store, pipe):
    faulthandler.enable()
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo",
        init_method=store.as_uri(),
        rank=rank,
        world_size=world,
        timeout=datetime.timedelta(seconds=SECONDS),
    )
    # Some calls look for a DDP among all live objects, and most of those are torch's modules.
    gc.freeze()
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        # `pytest.raises` fails with an exception that is not an `Exception`.
        except (Exception, pytest.fail.Exception, CheckpointException):
            pipe.send(traceback.format_exc())
