"""timm, transformers with peft, and torchmetrics."""

import pytest
import torch.utils.data as td
from fastai.vision.all import *

from tests.harness import same_as_one
from tests.learners import fitted, learner

pytestmark = pytest.mark.neighbours


def test_timm_models_optimizer_loss_and_sampler(n):
    def scenario(w):
        import timm.loss
        import timm.optim
        from timm.data.distributed_sampler import OrderedDistributedSampler

        def images(count, seed):
            generator = torch.Generator().manual_seed(seed)
            return td.TensorDataset(torch.randn(count, 3, 64, 64, generator=generator), torch.arange(count) % 3)

        def loaders():
            sets = images(30, 0), images(13, 1)
            return DataLoaders(
                *[td.DataLoader(s, w.bs(4), sampler=OrderedDistributedSampler(s, w.size, w.rank)) for s in sets]
            )

        def optimizer(params, lr, **_):
            return OptimWrapper(params, timm.optim.Lars, lr=lr)

        create = partial(timm.create_model, num_classes=3)
        return [
            fitted(w, learner(w, dls=loaders, model=lambda: create("test_efficientnet"), opt_func=SGD, lr=1e-3), 1),
            fitted(w, learner(w, dls=loaders, model=lambda: create("test_vit", img_size=64), opt_func=SGD), 1),
            fitted(w, learner(w, opt_func=optimizer, loss_func=timm.loss.LabelSmoothingCrossEntropy())),
        ]

    same_as_one(scenario, n, machines=1)


def test_transformers_with_peft(n):
    class Wrapped(nn.Module):
        def __init__(self, inner, output):
            super().__init__()
            self.inner, self.output = inner, output

        def forward(self, batch):
            return self.inner(**batch)[self.output]

    def scenario(w):
        import peft
        import transformers

        def loaders(collate):
            generator = torch.Generator().manual_seed(0)
            texts = [torch.randint(1, 40, (3 + index * 5 % 8,), generator=generator) for index in range(38)]
            return DataLoaders(*[td.DataLoader(part, w.bs(4), collate_fn=collate) for part in (texts[:25], texts[25:])])

        def padded(texts):
            ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
            return {"input_ids": ids, "attention_mask": (ids > 0).long()}

        def for_language_model(texts):
            batch = padded(texts)
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            return {**batch, "labels": labels}, labels

        def gpt2():
            sizes = dict(vocab_size=40, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
            config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
            lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
            return Wrapped(peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora), "loss")

        def bert():
            sizes = dict(
                vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
            )
            config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
            model = transformers.BertForSequenceClassification(config)
            model.gradient_checkpointing_enable()
            return Wrapped(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")), "logits")

        own_loss = dict(loss_func=lambda loss, _: loss, metrics=None, opt_func=SGD, lr=1.0)
        labelled = lambda texts: (padded(texts), torch.stack([text[0] % 2 for text in texts]))
        return [
            fitted(w, learner(w, dls=lambda: loaders(for_language_model), model=gpt2, **own_loss)),
            fitted(w, learner(w, dls=lambda: loaders(labelled), model=bert, opt_func=SGD, lr=0.5)),
        ]

    same_as_one(scenario, n, machines=1)


def test_torchmetrics(n):
    class Accumulated(Metric):
        def __init__(self, metric):
            self.metric = metric

        def reset(self):
            self.metric.reset()

        def accumulate(self, learn):
            self.metric.update(learn.pred, learn.y)

        @property
        def value(self):
            return self.metric.compute()

    def scenario(w):
        from torchmetrics import classification, functional

        metrics = [
            Accumulated(classification.MulticlassAUROC(3)),
            Accumulated(classification.MulticlassF1Score(3)),
            AvgMetric(partial(functional.accuracy, task="multiclass", num_classes=3, average="macro")),
        ]
        return fitted(w, learner(w, metrics=metrics))

    same_as_one(scenario, n, machines=1)
