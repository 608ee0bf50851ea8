"""Hugging Face style: LoRA fine-tuning with the transformers Trainer, configured by arguments and callbacks."""

import argparse
import os

import torch
from datasets import Dataset
from peft import LoraConfig, TaskType, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

SEQ_LEN = 8
TIMING_SUFFIXES = ("_runtime", "_per_second", "_time")


class CountStepsCallback(TrainerCallback):
    def __init__(self):
        self.steps = 0
        self.evaluated_at = []

    def on_step_end(self, args, state, control, **kwargs):
        self.steps += 1

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluated_at.append(self.steps)


def random_dataset(size, vocab_size):
    ids = torch.randint(min(vocab_size, 100), (size, SEQ_LEN)).tolist()
    return Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * SEQ_LEN] * size, "labels": ids})


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="lora-out")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    set_seed(42)

    use_gpu = torch.cuda.is_available() and world_size == 1
    training_args = TrainingArguments(
        output_dir=args.out,
        num_train_epochs=2,
        per_device_train_batch_size=6 // world_size,
        per_device_eval_batch_size=6 // world_size,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        lr_scheduler_type="cosine",
        warmup_steps=1,
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="eval_loss",
        greater_is_better=False,
        ddp_backend="gloo" if world_size > 1 else None,
        ddp_find_unused_parameters=False,
        use_cpu=not use_gpu,
        bf16=use_gpu,
        report_to=[],
    )

    model = AutoModelForCausalLM.from_pretrained(args.model)
    model.config.use_cache = False
    vocab_size = model.config.vocab_size
    model = get_peft_model(model, LoraConfig(task_type=TaskType.CAUSAL_LM, r=2, lora_alpha=8, lora_dropout=0.1))
    model.print_trainable_parameters()

    counter = CountStepsCallback()
    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=random_dataset(36, vocab_size),
        eval_dataset=random_dataset(6, vocab_size),
        callbacks=[EarlyStoppingCallback(early_stopping_patience=2), counter],
    )
    train_result = trainer.train()

    results = {
        "weights": {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad},
        "global_step": trainer.state.global_step,
        "training_loss": train_result.training_loss,
        "best_metric": trainer.state.best_metric,
        "best_step": trainer.state.best_global_step,
        "counted_steps": counter.steps,
        "evaluated_at": counter.evaluated_at,
        "log_history": [
            {key: value for key, value in entry.items() if not key.endswith(TIMING_SUFFIXES)}
            for entry in trainer.state.log_history
        ],
    }
    name = f"result{training_args.process_index}.pt" if world_size > 1 else "result.pt"
    torch.save(results, os.path.join(args.out, name))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
