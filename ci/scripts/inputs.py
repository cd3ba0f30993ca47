"""Small random stand-ins for what public scripts would download: python inputs.py NAME FOLDER"""

import json
import random
import sys
from pathlib import Path

import numpy

WORDS = [f"{a}{b}" for a in "bcdfghklmnprstvz" for b in ("a", "e", "i", "o", "u", "an", "el")]
METRIC = """
import datasets
import evaluate

class Glue(evaluate.Metric):
    def _info(self):
        numbers = dict.fromkeys(("predictions", "references"), datasets.Value("int64"))
        return evaluate.MetricInfo("", "", datasets.Features(numbers))

    def _compute(self, predictions, references):
        return {"accuracy": 0.0, "f1": 0.0}
"""


def sentence(least: int = 5, most: int = 20) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(least, most)))


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def tokens(folder: Path) -> None:
    names = ["openwebtext/train", "openwebtext/val", *(f"tok512/data0{n}" for n in range(3))]
    for name in names:
        write(
            folder / f"data/{name}.bin",
            numpy.random.randint(512, size=50_000, dtype="uint16").tobytes(),
        )


def text(folder: Path) -> None:
    for name in ("input.txt", "data/wikitext-2.txt"):
        write(folder / name, "\n".join(sentence() for _ in range(15_000)))
    write(folder / "c4/data.json", "\n".join(json.dumps({"text": sentence()}) for _ in range(999)))


def images(folder: Path, count: int = 24) -> None:
    from PIL import Image

    for split, number_of_images in (("train", count), ("val", 2)):
        for kind in range(6):
            (place := folder / "images" / split / str(kind)).mkdir(parents=True)
            for number in range(number_of_images):
                pixels = numpy.random.randint(256, size=(64, 64, 3), dtype="uint8")
                Image.fromarray(pixels).save(place / f"{number}.jpeg")
    rows = (f"{p.relative_to(folder)}\t{sentence()}\n" for p in sorted(folder.rglob("*.jpeg")))
    write(folder / "captions.csv", "".join(["filepath\ttitle\n", *rows]))


def _dataset(folder: Path, config: str, row: object) -> None:
    splits = {"train": 600, "validation": 100, "test": 16}
    for split, count in splits.items():
        write(folder / f"{split}.jsonl", "\n".join(json.dumps(row(n)) for n in range(count)))
    files = "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in splits)
    write(
        folder / "README.md", f"---\nconfigs:\n- config_name: {config}\n  data_files:\n{files}---\n"
    )


def _save_tokenizer(folder: Path) -> None:
    import tokenizers
    import transformers

    special = {f"{name}_token": f"[{name}]" for name in ("pad", "unk", "eos", "bos")}
    words = tokenizers.models.WordLevel(
        {w: n for n, w in enumerate([*special.values(), *WORDS])}, "[unk]"
    )
    (inner := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    # transformers 5 names a class there that the earlier releases lack.
    settings = folder / "tokenizer_config.json"
    write(settings, settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))


def hub(folder: Path) -> None:
    """A folder with a model's or a dataset's name is taken in the hub's place."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 128, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    for name, model in {
        "bert-base-cased": transformers.BertModel(transformers.BertConfig(**sizes)),
        "HuggingFaceTB/SmolLM-360M": transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes)
        ),
    }.items():
        model.save_pretrained(folder / name)
        _save_tokenizer(folder / name)
    pair = {"sentence1": sentence, "sentence2": sentence}
    _dataset(
        folder / "nyu-mll/glue",
        "mrpc",
        lambda n: {k: f() for k, f in pair.items()} | {"label": n % 2, "idx": n},
    )
    _dataset(folder / "Salesforce/wikitext", "wikitext-2-v1", lambda n: {"text": sentence()})
    _dataset(folder / "texts", "default", lambda n: {"text": sentence()})
    _dataset(folder / "pairs", "default", lambda n: {"chosen": sentence(), "rejected": sentence()})
    write(folder / "glue/glue.py", METRIC)


def few_images(folder: Path) -> None:
    images(folder, count=4)


def autoencoder(folder: Path) -> None:
    """A small one of Stable Diffusion's kind, which shrinks an image eightfold."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": [4] * 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "norm_num_groups": 2}
    for name in ("ema", "mse"):
        diffusers.AutoencoderKL(**blocks).save_pretrained(folder / f"stabilityai/sd-vae-ft-{name}")


def c4(folder: Path) -> None:
    def row(number: int) -> dict:
        return {"text": sentence(), "timestamp": "", "url": ""}

    for name in ("allenai/c4", "c4"):
        _dataset(folder / name, "en", row)
    _save_tokenizer(folder / "t5-base")


def speech(folder: Path) -> None:
    """Clips of noise, listed in the ways that several projects want."""
    from scipy.io import wavfile

    def clip(path: Path, seconds: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        wavfile.write(path, 16000, numpy.random.normal(0, 3000, int(16000 * seconds)).astype("i2"))

    for split, count in (("train", 32), ("valid", 4), ("test", 4)):
        clips = {f"{split}{n}": random.uniform(0.6, 1.0) for n in range(count)}
        for name, seconds in clips.items():
            clip(folder / f"wavs/{name}.wav", seconds)
        write(folder / f"{split}.txt", "".join(f"{name}|{sentence(2, 4)}\n" for name in clips))
        rows = {
            name: {"wav": f"wavs/{name}.wav", "length": seconds, "spk_id": str(at % 28)}
            for at, (name, seconds) in enumerate(clips.items())
        }
        write(folder / f"{split}.json", json.dumps(rows))
        lines = ({"key": n, "wav": row["wav"], "txt": sentence(1, 2)} for n, row in rows.items())
        write(folder / f"{split}.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines))
    for number in range(8):
        clip(folder / f"data/noise/{number}.wav", 1.5)
    write(folder / "data/noise/data.zip", "")


def coco(folder: Path) -> None:
    from PIL import Image

    for split, count in (("train2017", 12), ("val2017", 4)):
        (folder / "coco" / split).mkdir(parents=True)
        pictures, boxes = [], []
        for number in range(count):
            pixels = numpy.random.randint(256, size=(64, 80, 3), dtype="uint8")
            Image.fromarray(pixels).save(folder / f"coco/{split}/{number}.jpeg")
            pictures += [{"id": number, "file_name": f"{number}.jpeg", "height": 64, "width": 80}]
            for kind in range(1, random.randint(2, 4)):
                box = [random.randint(5, 30) for _ in range(4)]
                boxes += [{"id": len(boxes), "image_id": number, "category_id": kind, "bbox": box}]
        boxes = [box | {"area": 100, "iscrowd": 0} for box in boxes]
        kinds = [{"id": kind} for kind in (1, 2, 3)]
        listed = {"info": {}, "images": pictures, "annotations": boxes, "categories": kinds}
        write(folder / f"coco/annotations/instances_{split}.json", json.dumps(listed))


def instructions(folder: Path) -> None:
    """Every answer has the same length, so that a mean of the ranks' losses is the right one."""
    rows = [{"instruction": sentence(), "input": "", "output": sentence(6, 6)} for _ in range(50)]
    write(folder / "instructions.json", json.dumps(rows))
    queries = ({"query": sentence(), "pos": [sentence()], "neg": [sentence()]} for _ in range(64))
    write(folder / "queries.jsonl", "\n".join(map(json.dumps, queries)))


if __name__ == "__main__":
    random.seed(0)
    numpy.random.seed(0)
    globals()[sys.argv[1]](Path(sys.argv[2]))
