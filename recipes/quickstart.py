"""Train a character-level transformer whose weights are annotated and wrapped, under two modes.

Two annotations say how a weight is sharded and whether it decays. A wrapper keeps half of each
matrix at zero. One mode traces a NaN to its source, and another counts operators. None of the five
knows of the others, and the model is ordinary torch code. The same run is then made in plain torch,
with lists of names and masks to keep by hand, and the losses must agree.

The model is tiny and trains for seconds, so what it writes only begins to look like its text.

Usage: python quickstart.py [a UTF-8 text file; by default, Python's own reference manual]
"""

import copy
import functools
import sys
from collections import Counter
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import subclasskit as sk

WIDTH, CONTEXT, BATCH, STEPS = 64, 32, 32, 150
# With no limit, a large file or alphabet would make a run of seconds one of minutes.
MOST_CHARACTERS, MOST_LETTERS, OTHER = 1_000_000, 200, "\N{REPLACEMENT CHARACTER}"


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0

    def shard(self, rank, world):
        return self.chunk(world, self.shard_dim)[rank]


@sk.parameter
class NoDecay(nn.Parameter):
    pass


@sk.tensor
class Pruned:
    kept: torch.Tensor
    mask: torch.Tensor

    def materialize(self):
        return self.kept * self.mask

    def reencode(self, dense):  # every write, such as an optimizer's, comes through here
        return Pruned(dense * self.mask, self.mask)


@sk.probe(modules=True)
def nan_guard(op, args, kwargs, out):
    if op.is_view or "empty" in op.name():
        return None
    # A maximum is NaN if any element is. It stays on the device until the step is over.
    found = [t.amax() for t in sk.tensors_in(out) if t.is_floating_point()]
    return functools.reduce(torch.maximum, found) if found else None


def stop_at_nan(guard):
    if torch.stack([record.value for record in guard.records]).isnan().any():
        op, module, _ = next(record for record in guard.records if record.value.isnan())
        raise FloatingPointError(f"{op} made a NaN in {module}")
    guard.clear()


@sk.observer
def count(op, args, kwargs, out, *, into):
    into[op] += 1


class Transformer(nn.Module):
    def __init__(self, letters):
        super().__init__()
        self.embed, self.position = nn.Embedding(letters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, letters)

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.block(x, causal, is_causal=True))


def larger_half(weight):
    return weight.abs() > weight.abs().median()


def read_text(path):
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.\nName a text file, or none at all.")
    except UnicodeDecodeError:
        text = None
    # UTF-16 with no byte order mark is valid UTF-8, with a NUL beside each letter.
    if text is None or "\0" in text:
        sys.exit(f"{path} is not UTF-8 text.\nSave it as plain text in UTF-8.")
    if len(text) <= CONTEXT:
        sys.exit(f"{path} has {len(text)} characters.\nName a file with at least {CONTEXT + 1}.")
    return text


def train(model, decayed, undecayed, batches):
    """Yields the loss after each step."""
    groups = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused=True)
    for batch in batches:
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def annotate_and_wrap(model):
    sk.annotate(model, Sharded, where=lambda name, p: p.dim() == 2)
    sk.annotate(model, Sharded, where="*.linear2.weight", shard_dim=1)
    sk.annotate(model, NoDecay, where=lambda name, p: p.dim() == 1)
    sk.annotate(model.embed, NoDecay)
    sk.annotate(model.position, NoDecay)
    sk.wrap(model, lambda w: Pruned(w, larger_half(w)), where=lambda name, p: p.dim() == 2)


def train_under_modes(model, batches, counts):
    decayed = [p for p in model.parameters() if not isinstance(p, NoDecay)]
    undecayed = [p for p in model.parameters() if isinstance(p, NoDecay)]
    guard, losses = nan_guard(), []
    with sk.fuse(guard, count(into=counts)):
        for loss in train(model, decayed, undecayed, batches):
            stop_at_nan(guard)
            losses.append(loss)
    return losses


def train_in_plain_torch(model, batches):
    named = dict(model.named_parameters())
    masks = {name: larger_half(p) for name, p in named.items() if p.dim() == 2}
    decayed = [name for name in masks if name not in ("embed.weight", "position.weight")]
    undecayed = [p for name, p in named.items() if name not in decayed]

    def prune():
        for name, mask in masks.items():
            named[name].detach().mul_(mask)

    prune()
    for loss in train(model, [named[name] for name in decayed], undecayed, batches):
        prune()
        yield loss


@torch.no_grad()
def write(model, ids, length=70):
    for _ in range(length):
        odds = (model(ids[None, -CONTEXT:])[0, -1] / 0.6).softmax(-1)
        ids = torch.cat([ids, odds.multinomial(1)])
    return ids[-length:].tolist()


def main(path=None):
    text = "".join(topics.values()) if path is None else read_text(path)
    common = {letter for letter, _ in Counter(text).most_common(MOST_LETTERS)}
    cut = "the first " if len(text) == MOST_CHARACTERS else ""
    print(f"Training on {cut}{len(text):,} characters, {len(set(text)):,} of them distinct.")
    if len(set(text)) > MOST_LETTERS:
        print(f"All but the {MOST_LETTERS} commonest are read as {OTHER}.")
    text = [letter if letter in common else OTHER for letter in text]
    letters = sorted(set(text))
    numbers = {letter: number for number, letter in enumerate(letters)}
    windows = torch.tensor([numbers[letter] for letter in text]).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (STEPS, BATCH))]
    model = Transformer(len(letters))
    plain = copy.deepcopy(model)

    annotate_and_wrap(model)
    counts = Counter()
    losses = train_under_modes(model, tqdm(batches, "subclasskit", disable=None), counts)
    expected = list(train_in_plain_torch(plain, tqdm(batches, "plain torch", disable=None)))

    print("\nGenerated classes:")
    for name in ("embed.weight", "block.linear2.weight", "head.bias"):
        print(f"  {name:22}{type(model.get_parameter(name)).__name__}")
    weight = model.block.linear2.weight
    zeros, half = (weight == 0).float().mean(), list(weight.shard(0, 2).shape)
    print(f"block.linear2.weight is {zeros:.0%} zeros, and rank 0 of 2 would hold {half} of it.")
    print(f"The modes saw {counts.total():,} operators of {len(counts)} kinds, and no NaN.")

    print("\nstep  subclasskit  plain torch")
    for step in (1, *range(STEPS // 5, STEPS + 1, STEPS // 5)):
        print(f"{step:4}{losses[step - 1]:13.4f}{expected[step - 1]:13.4f}")
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    print(f"All {STEPS} losses match plain torch.")
    print(f"\nIt writes: {''.join(letters[number] for number in write(model, batches[0, 0]))!r}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__.splitlines()[-1])
    torch.set_num_threads(1)  # on matrices this small, threads mostly wait for each other
    main(*sys.argv[1:])
