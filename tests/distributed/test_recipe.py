import os
import re
import subprocess
import sys

from tests.distributed.ranks import LOOPBACK, ROOT, SECONDS, WORLD


def torchrun(script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORLD}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    launcher = subprocess.Popen([*command, script, *arguments], env=environment, **pipes)
    try:
        output, errors = launcher.communicate(timeout=2 * SECONDS)
    finally:
        # On SIGTERM the launcher stops its ranks. Killing it would leave them running.
        launcher.terminate()
        launcher.wait(timeout=60)
    assert launcher.returncode == 0, errors
    return output


def test_sharded_training_matches_one_process_and_resumes_on_another_mesh(tmp_path):
    output = torchrun(ROOT / "recipes/sharded_training.py", "--checkpoint", tmp_path)
    # Tensor parallelism splits the annotated dimension, and FSDP the other one.
    shards = re.findall(r"blocks.0.up.weight +shard_dim=0 .* (\(.*\)) of \(128, 32\)", output)
    assert shards == ["(64, 32)", "(128, 16)"], output
    losses = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)", output, re.MULTILINE)
    assert all(abs(float(ours) - float(plain)) < 2e-4 for ours, plain in losses)
    assert float(losses[-1][0]) < float(losses[0][0]) / 2
    assert float(re.search(r"in a weight: (\S+)", output)[1]) < 1e-4
    assert {"manifest.json", ".metadata"} <= {path.name for path in tmp_path.iterdir()}
