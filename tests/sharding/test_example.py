"""nbs/examples/distilgpt2.py, on the real weights, against transformers' own loading of them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import tests.harness  # noqa: F401 - it puts the checkout on PYTHONPATH

SCRIPT = Path(__file__).parents[2] / "nbs" / "examples" / "distilgpt2.py"
NAME = "distilbert/distilgpt2"


@pytest.mark.neighbours
@pytest.mark.timeout(900)
def test_distilgpt2_is_read_in_parts_learns_and_is_saved_whole(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    command = [sys.executable, "-m", "fastai_dist", "launch", "-n", "2", str(SCRIPT)]
    env = {**os.environ, "FASTAI_DIST_DEVICE": "cpu", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    assert "no use for" not in done.stderr
    before, after = map(float, re.search(r"perplexity (\S+) before, (\S+) after", done.stdout).groups())

    tokenizer = AutoTokenizer.from_pretrained(NAME, local_files_only=True)
    gpt = AutoModelForCausalLM.from_pretrained(NAME, local_files_only=True)
    tokens = torch.tensor(tokenizer("\n".join(topics.values())[:40_000], verbose=False).input_ids)
    rows = tokens[: 40 * 33].view(40, 33)[::5]

    @torch.no_grad()
    def perplexity():
        logits = gpt(rows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).exp().item()

    assert before == pytest.approx(perplexity(), abs=0.01)
    torch.nn.ModuleDict({"model": gpt}).load_state_dict(torch.load(tmp_path / "models" / "distilgpt2.pth"))
    assert after == pytest.approx(perplexity(), abs=0.01)
    assert after < 0.7 * before
    generated = gpt.generate(**tokenizer("A class definition", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert repr(tokenizer.decode(generated[0])) in done.stdout
