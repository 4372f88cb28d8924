"""Fine-tunes a pretrained model with Hugging Face's Trainer, in fp32 and through `attach`.

The text is Python's own help. It needs transformers and accelerate, and downloads the model.
"""

import argparse
import math
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from amp_kit.integrations.transformers import attach

CONTEXT, HELD_OUT = 64, 32
Rows = list[dict[str, torch.Tensor]]


def load_text(name: str) -> tuple[Rows, Rows]:
    """The rows to train on, and those to evaluate on."""
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    texts = sorted({" ".join(text.split()) for text in topics.values()})

    def rows(part: list[str]) -> Rows:
        tokens = torch.tensor(tokenizer(" ".join(part)).input_ids)
        return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]

    return rows(texts[1::2]), rows(texts[::2])[::10][:HELD_OUT]


def fine_tune(name: str, precision: str, steps: int, text: tuple[Rows, Rows]) -> str:
    """Returns a row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=1e-4,
            warmup_steps=steps // 10,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        trainer = Trainer(model, arguments, train_dataset=text[0], eval_dataset=text[1])
        trainer.remove_callback(PrinterCallback)
        if precision != "fp32":
            attach(trainer, dtype=precision)  # the only line that differs
        before = trainer.evaluate()["eval_loss"]
        losses = before, trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    skipped = sum(not math.isfinite(log.get("grad_norm", 0)) for log in trainer.state.log_history)
    return f"{precision:6}" + "".join(f"{loss:18.4f}" for loss in losses) + f"{skipped:18}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    text = load_text(options.model)
    columns = "held out, before", "training, mean", "held out, after", "steps skipped"
    print(" " * 6 + "".join(f"{column:>18}" for column in columns))
    for precision in ("fp32", "bf16", "fp16"):
        print(fine_tune(options.model, precision, options.steps, text), flush=True)


if __name__ == "__main__":
    main()
