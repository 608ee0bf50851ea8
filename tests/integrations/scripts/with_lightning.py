"""Lightning style: a LightningModule around a LoRA language model, with a DataModule, self.log and callbacks."""

import os
from argparse import ArgumentParser

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM


class RandomTokens(L.LightningDataModule):
    def __init__(self, vocab_size, batch_size):
        super().__init__()
        self.vocab_size = vocab_size
        self.batch_size = batch_size

    def setup(self, stage):
        ids = torch.randint(min(self.vocab_size, 100), (30, 8), generator=torch.Generator().manual_seed(0))
        self.train_ids, self.val_ids = ids[:24], ids[24:]

    def train_dataloader(self):
        return DataLoader(self.train_ids, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_ids, batch_size=self.batch_size)


class LitLora(L.LightningModule):
    def __init__(self, model_name, lr=2e-3):
        super().__init__()
        self.save_hyperparameters()
        base = AutoModelForCausalLM.from_pretrained(model_name)
        self.model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=8, lora_dropout=0.1))
        self.model.train()  # from_pretrained leaves it in eval mode
        self.val_ppl = Perplexity()
        self.epoch_metrics = []

    def forward(self, ids):
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False)

    def training_step(self, batch, batch_idx):
        loss = self(batch).loss
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        output = self(batch)
        self.val_ppl.update(output.logits[:, :-1], batch[:, 1:])
        self.log("val_loss", output.loss, prog_bar=True, sync_dist=True)
        self.log("val_ppl", self.val_ppl)

    def on_train_epoch_end(self):
        row = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        self.epoch_metrics.append({"epoch": self.current_epoch, "lr": self.optimizers().param_groups[0]["lr"], **row})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def main():
    parser = ArgumentParser()
    parser.add_argument("--out", default="lightning-out")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)
    devices = int(os.environ.get("WORLD_SIZE", 1))

    L.seed_everything(123, workers=True)
    module = LitLora(args.model)
    data = RandomTokens(module.model.config.vocab_size, batch_size=6 // devices)

    use_gpu = torch.cuda.is_available() and devices == 1
    checkpoint = ModelCheckpoint(monitor="val_loss", mode="min", save_top_k=1)
    trainer = L.Trainer(
        default_root_dir=args.out,
        accelerator="gpu" if use_gpu else "cpu",
        precision="16-mixed" if use_gpu else None,
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=3,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        callbacks=[checkpoint, EarlyStopping(monitor="val_loss", patience=2)],
    )
    trainer.fit(module, datamodule=data)

    results = {
        "weights": {name: p.detach().clone() for name, p in module.named_parameters() if p.requires_grad},
        "epoch_metrics": module.epoch_metrics,
        "global_step": trainer.global_step,
        "best_val_loss": checkpoint.best_model_score.item(),
    }
    torch.save(results, os.path.join(args.out, f"result{trainer.global_rank}.pt" if devices > 1 else "result.pt"))
    if torch.distributed.is_initialized():
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
