"""A spoken-digit classifier with augmentation.

python experiments/speech.py --data free-spoken-digit-dataset/recordings --out runs/speech --resume

The data is the Free Spoken Digit Dataset (github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0): files named
{digit}_{speaker}_{take}.wav. Takes 0 to 4 are its official test split, which is scored once, at the end. Takes 5 and 6
are held out of training for validation.
"""

import argparse
import functools
import random
import re
import sys
import wave
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import resumable as rs

RATE, CLIP = 8000, 8000  # Hz, and samples.
WINDOW, HOP, BANDS = 256, 100, 40
MOST_STRETCH = 1.12
Recording = tuple[Tensor, int]


def split_files(folder: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {"train": [], "valid": [], "test": []}
    for path in sorted(folder.rglob("*.wav")):  # Sorted, as the order of a folder differs between machines.
        if match := re.fullmatch(r"\d_.+_(\d+)", path.stem):
            splits["test" if int(match[1]) < 5 else "valid" if int(match[1]) < 7 else "train"].append(path)
    if not all(splits.values()):
        sys.exit(f"{folder} needs files like 7_theo_0.wav, with takes 0-4 (test), 5-6 (validation), 7 up (training).")
    return splits


def read_wave(source: str | IO[bytes], name: str) -> Tensor:
    try:
        with wave.open(source, "rb") as file:
            if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2) or not file.getnframes():
                raise wave.Error("it has another format, or no sound")
            sound = torch.from_numpy(np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32))
    except (wave.Error, EOFError, ValueError) as error:
        sys.exit(f"{name} must be a 16-bit mono WAV file at {RATE} Hz: {str(error) or 'it ends early'}.")
    return sound / sound.abs().max().clamp(min=1)


@functools.cache
def mel_filters() -> Tensor:
    """Triangles that are evenly spaced on the mel scale, log(1 + f / 700 Hz)."""
    mels = torch.log1p(torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    positions = mels / mels[-1] * (BANDS + 1)
    return (1 - (positions - torch.arange(1, BANDS + 1)[:, None]).abs()).clamp(min=0)


def disturbed(sound: Tensor) -> Tensor:
    """Augmentation draws on the global generators, which the run keys for each sample."""
    length = round(len(sound) * random.uniform(0.88, MOST_STRETCH))
    sound = F.interpolate(sound[None, None], length, mode="linear")[0, 0] * random.uniform(0.5, 1.5)
    return sound + torch.randn(length) * 10 ** random.uniform(-4, -2)


def spectrogram(sound: Tensor, augment: bool) -> Tensor:
    """Log-mel bands x frames."""
    spectrum = torch.stft(sound, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True)
    features = torch.log1p(1000 * mel_filters() @ (spectrum.real**2 + spectrum.imag**2))
    for axis in (0, 1) if augment else ():  # Blank a few bands, and a few frames.
        width = random.randint(0, 5)
        features.narrow(axis, random.randint(0, features.shape[axis] - width), width).zero_()
    return features


class Digits(torch.utils.data.Dataset[Recording]):
    def __init__(self, files: list[Path], augment: bool) -> None:
        self.recordings = [(read_wave(str(path), str(path)), int(path.name[0])) for path in files]
        self.augment = augment

    def __len__(self) -> int:
        return len(self.recordings)

    def __getitem__(self, index: int) -> Recording:
        sound, digit = self.recordings[index]
        sound = disturbed(sound) if self.augment else sound
        room = max(0, CLIP - len(sound))
        before = random.randint(0, room) if self.augment else room // 2
        return spectrogram(F.pad(sound[:CLIP], (before, room - before)), self.augment), digit


def classifier() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv1d(inputs, outputs, 5, stride, padding=2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())

    blocks = [block(BANDS, 64, 1), block(64, 96, 2), block(96, 128, 2), block(128, 128, 2)]
    # Eleven frames are left. Adaptive pooling would do too, but has no deterministic backward on CUDA.
    head = [nn.MaxPool1d(11), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 10)]
    return nn.Sequential(nn.BatchNorm1d(BANDS), *blocks, *head)


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> rs.Output:
    features, digits = batch
    logits = model(features)
    mean = F.cross_entropy(logits, digits, label_smoothing=0.1)
    return rs.Output(mean, metrics={"acc": (logits.argmax(1) == digits).float().mean()})


def parse_arguments() -> argparse.Namespace:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of WAV files")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="of a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=2, help="in a step, over all ranks")
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--augment", type=bool, default=True)
    parser.add_argument("--engine", choices=["ddp", "elastic", "fsdp", "deepspeed"], default="ddp")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save-every", default="auto", help="steps, or a time")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    loaders = {
        name: rs.Loader(
            Digits(files, augment=args.augment and name == "train"),
            batch_size=args.batch_size,
            num_workers=args.workers,
        )
        for name, files in split_files(args.data).items()
    }
    with rs.Run(
        args.out,
        seed=args.seed,
        seeds=args.seeds,
        config=args,
        resume=args.resume,
        may_change=args.may_change,
        engine=args.engine,
        precision=args.precision,
    ) as run:
        model = run.fit(
            classifier(),
            loss,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.05),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs),
            schedule_by="epoch",
            train=loaders["train"],
            valid=loaders["valid"],
            epochs=args.epochs,
            micro_batches=args.micro_batches,
            clip_norm=5.0,
            save_every=args.save_every,
        )
        scores = run.validate(model, loss, {"test": loaders["test"]})
        if run.rank == 0:
            print(f"test accuracy {scores['test/acc']:.2%}")


if __name__ == "__main__":
    main()
