"""Fine-tune Hugging Face's distilgpt2 without building it whole: each rank reads and trains only its part.

pip install transformers
fastai-dist launch -n 2 distilgpt2.py

The text is Python's own language reference, which comes with Python.
"""

from pydoc_data.topics import topics

from fastai.text.all import *
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fastai_dist import *

NAME, LENGTH = "distilbert/distilgpt2", 32
FILES = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]


class Logits(Module):
    """Takes a dict batch. The loss is left to the Learner, which weighs each rank's part of it."""

    def __init__(self, model):
        self.model = model

    def forward(self, batch):
        return self.model(**batch, use_cache=False).logits


folder = once_per_node(snapshot_download, NAME, allow_patterns=FILES)
tokenizer = AutoTokenizer.from_pretrained(folder)
with torch.device("meta"):  # shapes only, so this takes no memory
    gpt = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

set_seed(0)
tokens = tensor(tokenizer("\n".join(topics.values())[:40_000], verbose=False).input_ids)
rows = tokens[: 40 * (LENGTH + 1)].view(40, -1)
items = [({"input_ids": row[:-1], "attention_mask": torch.ones(LENGTH)}, row[1:]) for row in rows]
train, valid = [item for index, item in enumerate(items) if index % 5], items[::5]
dls = DataLoaders(DataLoader(train, bs=4, shuffle=True), DataLoader(valid, bs=4), device=default_device())
learn = Learner(dls, Logits(gpt), CrossEntropyLossFlat(), metrics=Perplexity())

with learn.distrib_ctx(shard="model", weights=folder):
    before = learn.validate()[1]
    learn.fit_one_cycle(1, 2e-4, cbs=GradientClip())
    after = learn.validate()[1]
    learn.save("distilgpt2", with_opt=False)  # an ordinary file, which only rank 0 holds whole
    with learn.unsharded():  # every rank has all the weights for the length of this block
        prompt = tokenizer("A class definition", return_tensors="pt").to(default_device())
        generated = gpt.generate(**prompt, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.eos_token_id)

process_state().print(f"perplexity {before:.2f} before, {after:.2f} after")
process_state().print(repr(tokenizer.decode(generated[0])))
