"""Fine-tune Hugging Face's distilgpt2 with its weights, gradients and optimizer state sharded over the ranks.

pip install transformers
fastai-dist launch -n 2 distilgpt2.py

The text is Python's own language reference, which comes with Python.
"""

from pydoc_data.topics import topics

from fastai.text.all import *
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastai_dist import *

NAME, LENGTH = "distilbert/distilgpt2", 64


class Logits(Module):
    """Takes a dict batch. The loss is left to the Learner, which weighs each rank's part of it."""

    def __init__(self, model):
        self.model = model

    def forward(self, batch):
        return self.model(**batch, use_cache=False).logits


with main_process_first(local=True):  # one download on each machine
    tokenizer, gpt = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)

set_seed(0)
tokens = tensor(tokenizer("\n".join(topics.values())[:40_000], verbose=False).input_ids)
rows = tokens[: 120 * (LENGTH + 1)].view(120, -1)[torch.randperm(120)]
items = [({"input_ids": row[:-1], "attention_mask": torch.ones(LENGTH)}, row[1:]) for row in rows]
dls = DataLoaders(DataLoader(items[:96], bs=4, shuffle=True), DataLoader(items[96:], bs=4), device=default_device())
learn = Learner(dls, Logits(gpt), CrossEntropyLossFlat(), metrics=Perplexity())

with learn.distrib_ctx(shard="model"):
    before = learn.validate()[1]
    learn.fit_one_cycle(1, 2e-4, cbs=GradientClip())
    after = learn.validate()[1]

process_state().print(f"perplexity {before:.1f} before, {after:.1f} after")
