"""Writes `specs/fixtures/models/text-gguf-*`: small GGUF files, each beside its original.

Run it as `target/engines/bin/python tests/gguf/make_text.py`, after `.ci/engines`.
"""

import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[2]
SOURCE, MODELS = ROOT / "target/engines/source", ROOT / "specs/fixtures/models"
sys.path[:0] = map(str, [SOURCE, SOURCE / "gguf-py", ROOT / "oracles/python"])

import convert_hf_to_gguf  # noqa: E402
import gguf  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from save import random_model  # noqa: E402
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split  # noqa: E402

# For each of llama.cpp's pre-tokenizers: what counts as a letter, and a run of digits.
KINDS = {"qwen35": (r"\p{L}\p{M}", r"\p{N}"), "llama-bpe": (r"\p{L}", r"\p{N}{1,3}")}
# A GGUF file marks the first three as end tokens by their ids, and the fourth only by its name.
ENDS = {"eos": "<|im_end|>", "eot": "<|eot|>", "eom": "<|eom|>", "pad": "<|endoftext|>"}
START = "<|start|>"
TRAINED_TOKENS = 352


def make_tokenizer(kind: str) -> tokenizers.Tokenizer:
    """Its merges are learnt from whole prompts, so a text split elsewhere gets other ids."""
    workload = tomllib.loads((ROOT / "specs/fixtures/workloads/text-splits.toml").read_text())
    prompts = [request["prompt"] for request in workload["requests"] if "prompt" in request]
    as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer = as_bytes
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TRAINED_TOKENS, initial_alphabet=ByteLevel.alphabet(), max_token_length=6
    )
    tokenizer.train_from_iterator(prompts, trainer)
    letters, digits = KINDS[kind]
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer.pre_tokenizer = Sequence([Split(tokenizers.Regex(pattern), "isolated"), as_bytes])
    tokenizer.add_special_tokens([START, "<|im_start|>", *ENDS.values()])
    tokenizer.add_tokens(["<think>", "</think>"])
    if kind == "llama-bpe":
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{START} $A",
            pair=f"{START} $A {START} $B",
            special_tokens=[(START, tokenizer.token_to_id(START))],
        )
    return tokenizer


def write_source(kind: str, folder: Path) -> None:
    def write(name: str, content: dict[str, Any]) -> None:
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    tokenizer = make_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    names = {f"{role}_token": text for role, text in ({"bos": START} | ENDS).items()}
    write("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | names)
    shutil.copy(MODELS / "text-bytes/chat_template.jinja", folder)
    config = json.loads((MODELS / "text-bytes/config.json").read_text())
    del config["proofmark_seed"]
    config |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config["vocab_size"] = tokenizer.get_vocab_size()
    config["eos_token_id"] = [tokenizer.token_to_id(text) for text in ENDS.values()]
    write("config.json", config)


def convert(kind: str, source: Path, target: Path) -> None:
    special_vocab = gguf.SpecialVocab

    def with_every_end(*arguments: Any, **keywords: Any) -> Any:
        """The converter writes the ids of `eot` and `eom` only for some families."""
        return special_vocab(*arguments, **keywords, special_token_types=["bos", *ENDS])

    random_model(source, 1).to(torch.bfloat16).save_pretrained(source)
    sys.argv = ["", str(source), "--outtype=bf16", f"--outfile={target}", "--model-name=model"]
    with (
        mock.patch.object(TextModel, "get_vocab_base_pre", return_value=kind),
        mock.patch.object(gguf, "SpecialVocab", with_every_end),
    ):
        convert_hf_to_gguf.main()


def main() -> None:
    torch.set_grad_enabled(False)
    for kind in KINDS:
        folder = MODELS / f"text-gguf-{kind}"
        folder.mkdir(exist_ok=True)
        write_source(kind, folder)
        with tempfile.TemporaryDirectory() as scratch:
            source = shutil.copytree(folder, Path(scratch) / "source")
            convert(kind, source, folder / "model.gguf")


if __name__ == "__main__":
    main()
