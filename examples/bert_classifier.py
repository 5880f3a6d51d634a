"""Fine-tunes a Hugging Face BERT to classify texts, or pairs of texts, from a CSV or TSV file.

    python examples/bert_classifier.py --train_file reviews.csv --root_dir runs/reviews
    examples/bert_classifier.sh --train_file reviews.csv --root_dir runs/reviews    # torchrun

Run it again to resume, on any number of workers. The manual is docs/bert.md.
"""

import argparse
import hashlib
import json
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import torch
from text_table import Row, Table, check_labels, label_names, read_table, write_table

from alf_ddp import InputError, TrainingError, errors
from alf_ddp.adaptive import AdaptiveDataIterator, AdaptiveDataParallel


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def parse_flags() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def flag(name: str, kind: type, default: Any, text: str, **options: Any) -> None:
        text += "" if default is None else f" (default: {default})"
        parser.add_argument(f"--{name}", type=kind, default=default, help=text, **options)

    flag("train_file", Path, None, "CSV or TSV of texts and labels", required=True)
    flag("root_dir", Path, None, "folder for checkpoints, model and predictions", required=True)
    flag("eval_file", Path, None, "labelled rows to evaluate on, in place of --eval_fraction")
    flag("eval_fraction", float, 0.1, "share of the training file that is held out")
    flag("predict_file", Path, None, "rows to label; gives ROOT_DIR/predictions.csv")
    flag("text_column", str, "text", "column of the text")
    flag("pair_column", str, None, "column of the second text, for pairs")
    flag("label_column", str, "label", "column of the label")
    flag("encoding", str, None, "of the files, unless UTF-8, UTF-16 or Windows-1252")
    flag("model", str, "google-bert/bert-base-uncased", "name on the Hugging Face hub, or folder")
    flag("max_length", int, 128, "tokens that are kept of each row")
    flag("epochs", int, 3, "passes over the training rows")
    flag("batch_size", int, 32, "rows in a step, over all workers")
    flag("max_batch_size", int, None, "lets the batch size adapt, up to this")
    flag("lr", float, 3e-5, "peak learning rate")
    flag("checkpoint_interval", int, 0, "in steps; 0 is every five minutes")
    flag("device", str, "auto", "auto takes GPUs if there are any", choices=["auto", "cpu", "cuda"])
    flag("seed", int, 0, "for the held-out rows, the order and the new weights")
    parser.add_argument(
        "--partition_optimizer", action="store_true", help="divides Adam's state among the workers"
    )
    flags = parser.parse_args()
    least = {"epochs": 1, "batch_size": 1, "max_length": 8, "checkpoint_interval": 0, "seed": 0}
    for name, minimum in least.items():
        errors.check_integer(f"--{name}", getattr(flags, name), minimum)
    if flags.max_batch_size is not None:
        errors.check_integer("--max_batch_size", flags.max_batch_size, flags.batch_size)
    errors.check_positive("--lr", flags.lr)
    errors.check_number("--eval_fraction", flags.eval_fraction, 0, 1)
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, but torch finds no GPU. Use --device cpu.")
    if flags.root_dir.is_file():
        raise InputError(f"--root_dir {flags.root_dir} is a file. Name a folder.")
    return flags


def read(flags: argparse.Namespace, path: Path, labelled: bool = True) -> Table:
    columns = [flags.text_column, *([flags.pair_column] if flags.pair_column else [])]
    table = read_table(path, columns, flags.label_column if labelled else None, flags.encoding)
    if os.environ.get("RANK", "0") == "0":
        for note in table.notes:
            print(f"note: {errors.printable(note)}", file=sys.stderr)
    return table


def split(flags: argparse.Namespace, table: Table, labels: list[str]) -> dict[str, list[Row]]:
    if flags.eval_file:
        held_out = read(flags, flags.eval_file)
        check_labels(held_out, labels)
        return {"train": table.rows, "eval": held_out.rows}
    # Copies of a text stay on one side, or the accuracy would reward memorising.
    texts = sorted({row.texts for row in table.rows})
    held = set(random.Random(flags.seed).sample(texts, round(len(texts) * flags.eval_fraction)))
    if not 0 < len(held) < len(texts):
        raise InputError(
            f"--eval_fraction {flags.eval_fraction} holds out {len(held)} of {len(texts)} "
            "different texts. Change it, or give an --eval_file."
        )
    return {
        "train": [row for row in table.rows if row.texts not in held],
        "eval": [row for row in table.rows if row.texts in held],
    }


def load_bert(flags: argparse.Namespace, labels: list[str]) -> tuple[Any, Any]:
    """The tokenizer, and the network with an output for each label."""
    transformers = errors.import_extra("transformers", "The BERT example", "transformers")
    transformers.logging.set_verbosity_error()  # it warns of the new head, on each worker
    transformers.logging.disable_progress_bar()
    torch.manual_seed(flags.seed)
    try:
        config = transformers.AutoConfig.from_pretrained(
            flags.model,
            id2label=dict(enumerate(labels)),
            label2id={label: index for index, label in enumerate(labels)},
            problem_type="single_label_classification",
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
        if tokenizer.pad_token is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("It lacks a vocabulary or a padding token.")
        # RoBERTa has 514 positions for 512 tokens, and a tokenizer saved here has a lower limit.
        longest = max(tokenizer.model_max_length, 512)
        longest = min(longest, getattr(config, "max_position_embeddings", longest))
        errors.check_number("--max_length", flags.max_length, 8, longest)
        # A head that was made for another number of labels is replaced.
        net = transformers.AutoModelForSequenceClassification.from_pretrained(
            flags.model, config=config, ignore_mismatched_sizes=True, dtype=torch.float32
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"--model {flags.model} cannot be loaded. Give a BERT's name on the Hugging Face hub, "
            f"or a folder written by save_pretrained. ({' '.join(str(error).split())[:200]})"
        ) from None
    tokenizer.model_max_length = flags.max_length  # saved, so later use cuts texts alike
    return tokenizer, net


def refuse_other_job(
    model: AdaptiveDataParallel, flags: argparse.Namespace, rows: list[Row], labels: list[str]
) -> None:
    """A checkpoint's place in the data, and its weights, mean nothing in another job."""
    digest = hashlib.sha256(json.dumps([(row.texts, row.label) for row in rows]).encode())
    job = {"--model": flags.model, "labels": labels, "training rows": digest.hexdigest()[:12]}
    saved = dict(job)
    model.register("job", saved)  # on resuming, this fills it from the checkpoint
    for name in job:
        if saved[name] != job[name]:
            raise InputError(
                f"{flags.root_dir} was started with {name} {saved[name]}, not {job[name]}. Use "
                "the same model, file, --seed and --eval_fraction, or a new --root_dir."
            )


@torch.no_grad()
def evaluate(model: AdaptiveDataParallel, data: AdaptiveDataIterator) -> dict[str, float]:
    model.eval()
    for batch in data.switch("eval"):
        model.metrics.add("accuracy", model(**batch).logits.argmax(1) == batch["labels"])
    means = model.metrics.means()
    model.metrics.clear()
    return means


@torch.no_grad()
def predict(model: AdaptiveDataParallel, data: AdaptiveDataIterator) -> list[tuple[int, float]]:
    """Each row's likeliest class and its probability, in the file's order."""
    model.eval()
    mine = []
    for batch in data.switch("predict"):
        chances, classes = model(**batch).logits.softmax(1).max(1)
        # A batch that is only padding has no indices.
        mine += zip(data.indices, classes.tolist(), chances.tolist(), strict=False)
    return [row[1:] for row in sorted(row for part in model.gather(mine) for row in part)]


def main() -> None:
    flags = parse_flags()
    table = read(flags, flags.train_file)
    labels = label_names(table)
    datasets = split(flags, table, labels)
    unlabelled = flags.predict_file and read(flags, flags.predict_file, labelled=False)
    if unlabelled:
        datasets["predict"] = unlabelled.rows
    tokenizer, net = load_bert(flags, labels)

    def collate(rows: list[Row]) -> dict[str, torch.Tensor]:
        columns = map(list, zip(*(row.texts for row in rows), strict=True))
        batch = dict(tokenizer(*columns, padding=True, truncation=True, return_tensors="pt"))
        if rows[0].label is not None:
            batch["labels"] = torch.tensor([net.config.label2id[row.label] for row in rows])
        return batch

    # The rate rises for the first tenth of the steps, and then falls to zero.
    steps = flags.epochs * -(-len(datasets["train"]) // flags.batch_size)
    optimizer = torch.optim.AdamW(net.parameters(), lr=flags.lr)
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0, min(1, 10 * (step + 1) / steps, (1 - step / steps) / 0.9))
    )
    model = AdaptiveDataParallel(
        net,
        optimizer,
        lr_scheduler,
        root_dir=flags.root_dir,
        device=flags.device,
        partition_optimizer=flags.partition_optimizer,
        checkpoint_interval=flags.checkpoint_interval,
    )
    refuse_other_job(model, flags, datasets["train"], labels)
    data = AdaptiveDataIterator(
        datasets,
        batch_size=flags.batch_size,
        max_batch_size=flags.max_batch_size,
        collate_fn=collate,
        seed=flags.seed,
    )

    def say(text: str) -> None:
        if model.rank == 0:
            print(text, flush=True)

    say(f"{len(datasets['train'])} training rows, {len(labels)} labels, from step {model.steps}")
    means = None
    for epoch in model.epochs(flags.epochs):
        model.train()
        for batch in data.switch("train"):
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            lr_scheduler.step()
            model.metrics.add_mean("loss", loss)
        means = evaluate(model, data)
        say(f"epoch {epoch + 1}: loss {means['loss']:.4f}, accuracy {means['accuracy']:.4f}")

    accuracy = (means or evaluate(model, data))["accuracy"]  # a finished run has no epoch left
    counts = Counter(row.label for row in datasets["eval"])
    majority = max(counts.values()) / counts.total()
    say(f"held-out accuracy {accuracy:.4f}, majority class {majority:.4f}, {counts.total()} rows")
    if model.rank == 0:
        net.save_pretrained(flags.root_dir / "model")
        tokenizer.save_pretrained(flags.root_dir / "model")
    say(f"Saved {flags.root_dir / 'model'}")

    if unlabelled:
        lines = [[*unlabelled.header, "predicted_label", "probability"]]
        for row, (index, chance) in zip(unlabelled.rows, predict(model, data), strict=True):
            lines.append([*row.cells, labels[index], f"{chance:.4f}"])
        if model.rank == 0:
            write_table(flags.root_dir / "predictions.csv", lines)
        say(f"Saved {flags.root_dir / 'predictions.csv'}")


if __name__ == "__main__":
    try:
        main()
    except (InputError, TrainingError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # if the first worker has this error too, the launcher ends this one
        print(f"error: {errors.printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
