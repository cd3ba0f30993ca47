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


def images(folder: Path) -> None:
    from PIL import Image

    for split, count in (("train", 24), ("val", 2)):
        for kind in range(6):
            (place := folder / "images" / split / str(kind)).mkdir(parents=True)
            for number in range(count):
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


def hub(folder: Path) -> None:
    """A folder with a model's or a dataset's name is taken in the hub's place."""
    import tokenizers
    import transformers

    special = {f"{name}_token": f"[{name}]" for name in ("pad", "unk", "eos", "bos")}
    words = tokenizers.models.WordLevel(
        {w: n for n, w in enumerate([*special.values(), *WORDS])}, "[unk]"
    )
    (inner := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 128, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    for name, model in {
        "bert-base-cased": transformers.BertModel(transformers.BertConfig(**sizes)),
        "HuggingFaceTB/SmolLM-360M": transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes)
        ),
    }.items():
        model.save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(
            folder / name
        )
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


if __name__ == "__main__":
    random.seed(0)
    numpy.random.seed(0)
    globals()[sys.argv[1]](Path(sys.argv[2]))
