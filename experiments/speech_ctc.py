"""Speech recognition with CTC: spelling out spoken digits, from tar shards.

python -m experiments.speech_ctc --data free-spoken-digit-dataset/recordings --out runs/ctc --resume

The first launch packs the recordings into `--shards`. experiments/speech.py says what the data is and how it is split.
"""

import io
import itertools
import os
import tarfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import resumable as rs
from experiments import speech

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
LETTERS = "-" + "".join(sorted(set("".join(WORDS))))  # The blank comes first.
SHARD_SIZE, SILENCE = 100, 1200  # Recordings; and samples on each side, so that the shortest word can be spelled.
Sample = tuple[Tensor, str]


def pack(recordings: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, files in speech.split_files(recordings).items():
        count = -(-len(files) // SHARD_SIZE)
        for number in range(count):
            if not (shard := folder / f"{split}-{number:03d}.tar").exists():
                with tarfile.open(draft := shard.with_suffix(f".{os.getpid()}"), "w") as tar:
                    for file in files[number::count]:
                        tar.add(file, file.name)
                draft.replace(shard)


def frames_in(record: dict[str, Any]) -> int:
    """At most: augmentation may stretch the sound."""
    return int(speech.MOST_STRETCH * len(record["wav"]) / 2 + 2 * SILENCE) // speech.HOP + 1


def loader(folder: Path, split: str, max_frames: int, workers: int) -> rs.Loader:
    def decode(record: dict[str, Any]) -> Sample:
        sound, augment = speech.read_wave(io.BytesIO(record["wav"]), record["key"]), split == "train"
        sound = F.pad(speech.disturbed(sound) if augment else sound, (SILENCE, SILENCE))
        return speech.spectrogram(sound, augment).T, WORDS[int(record["key"][0])]

    shards = rs.Shards(folder.glob(f"{split}-*.tar"), decode, length=frames_in)
    sampler = shards.sampler(max_tokens=max_frames)
    # CTC reads the lengths, which are the batch's second part, on the host.
    return rs.Loader(shards, sampler, collate_fn=collate, keep_on_host=[1], num_workers=workers)


def collate(samples: list[Sample]) -> tuple[Tensor, Tensor, list[str]]:
    features, words = zip(*samples, strict=True)
    return pad_sequence(list(features), batch_first=True), torch.tensor([len(each) for each in features]), list(words)


class Speller(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.BatchNorm1d(speech.BANDS)]
        for inputs, stride, dilation in (speech.BANDS, 2, 1), (width, 1, 1), (width, 1, 2), (width, 1, 3):
            convolution = nn.Conv1d(inputs, width, 5, stride, padding=2 * dilation, dilation=dilation, bias=False)
            layers += [convolution, nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)]
        self.encoder, self.head = nn.Sequential(*layers), nn.Linear(width, len(LETTERS))

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.encoder(features.transpose(1, 2)).transpose(1, 2)).float().log_softmax(2)


def loss(model: nn.Module, batch: tuple[Tensor, Tensor, list[str]]) -> rs.Output:
    features, frames, words = batch
    scores = model(features)
    steps = (frames + 1) // 2
    targets = torch.tensor([LETTERS.index(c) for word in words for c in word], device=scores.device)
    sizes = torch.tensor(list(map(len, words)))
    # CUDA's own gradient of this is not deterministic. Inside a run, one that is takes its place.
    total = F.ctc_loss(scores.transpose(0, 1), targets, steps, sizes, reduction="sum")
    heard = () if model.training else (decoded(row[:count]) for row, count in zip(scores.cpu(), steps, strict=True))
    return rs.Output(rs.Sum(total), weight=sizes.sum(), predictions=list(zip(heard, words, strict=False)))


def decoded(scores: Tensor) -> str:
    return "".join(LETTERS[letter] for letter, _ in itertools.groupby(scores.argmax(1).tolist()) if letter)


def edits(heard: str, said: str) -> int:
    """The Levenshtein distance."""
    row = list(range(len(said) + 1))
    for done, letter in enumerate(heard, 1):
        above, row = row, [done]
        for place, other in enumerate(said):
            row.append(min(above[place] + (letter != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def error_rates(pairs: list[tuple[str, str]]) -> dict[str, float]:
    letters = sum(edits(heard, said) for heard, said in pairs) / sum(len(said) for _, said in pairs)
    return {"cer": letters, "wer": sum(heard != said for heard, said in pairs) / len(pairs)}


def main() -> None:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of WAV files")
    parser.add_argument("--shards", type=Path, default=Path("runs/digit-shards"))
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--max-frames", type=int, default=1200, help="in a micro-batch, padding included")
    parser.add_argument("--lr.encoder", type=float, default=4e-3)
    parser.add_argument("--lr.head", type=float, default=8e-3)
    parser.add_argument("--average", type=int, default=5, help="how many of the best epochs to average")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    pack(args.data, args.shards)
    train, valid, test = (
        loader(args.shards, name, args.max_frames, args.workers) for name in ("train", "valid", "test")
    )

    with rs.Run(
        args.out, seed=args.seed, seeds=args.seeds, config=args, resume=args.resume, may_change=args.may_change
    ) as run:
        model = run.fit(
            Speller(),
            loss,
            optimizer=lambda model: torch.optim.AdamW(rs.optim.groups(model, 0.05, lr=vars(args.lr))),
            scheduler=lambda optimizer: rs.optim.WarmupLR(optimizer, warmup_steps=200),
            train=train,
            valid=valid,
            evaluate=error_rates,
            monitor="valid/cer",
            keep_best=args.average,
            epochs=args.epochs,
            micro_batches=2,
            clip_norm=5.0,
        )
        view = rs.read(run.path)
        for name, count in ("best", 1), ("averaged", args.average):
            model.load_state_dict(view.weights(view.choose(count)))
            run.validate(model, loss, {f"test_{name}": test}, error_rates)


if __name__ == "__main__":
    main()
