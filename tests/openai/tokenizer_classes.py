"""Tokens and texts against `AutoTokenizer`, for each family with each class that it may name."""

import json
import tempfile
from pathlib import Path

from serving import byte_model, expect, post, served, write_json
from tokenizer_files import TEMPLATE, check
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

# Each class splits it in its own way: it has digits, a loose accent, and a Hindi vowel mark.
TEXT = "A 12 .a e\u0301 \u0915\u093f ab<|endoftext|>"
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_text": {
        "layer_types": ["full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
    },
}
CLASSES = [
    {"tokenizer_class": None},
    {"tokenizer_class": "PreTrainedTokenizerFast"},
    {"tokenizer_class": "GPT2Tokenizer"},
    {"tokenizer_class": "Qwen2TokenizerFast", "add_prefix_space": True},
    {"tokenizer_class": "Qwen3_5Tokenizer", "pad_token": None},
]


def unusual_tokenizer():
    """No class has its normaliser or its lack of splits, or takes a word that no merge makes."""
    # The last merge joins the Hindi letter's last byte to its mark's first.
    merges = [("1", "2"), (".", "a"), ("ķ", "à")]
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġab", *map("".join, merges)]
    vocabulary = {name: at for at, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("a", "b")])
    return tokenizer


def save(folder, family, settings):
    model = byte_model(folder, chat_template=TEMPLATE + "{{ unk_token }}", **settings)
    unusual_tokenizer().save(str(model / "tokenizer.json"))
    config = json.loads((model / "config.json").read_text()) | FAMILIES[family]
    shape = {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 272}
    write_json(model / "config.json", config | shape | {"model_type": family})
    return model


def compare(flags, tokenizer, case):
    with served(*flags) as url:
        ids = tokenizer(TEXT).input_ids
        expect(post(f"{url}/tokenize", prompt=TEXT)["tokens"], ids, f"the words of {case}")
        check(url, tokenizer, case)


def main():
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        for family in FAMILIES:
            for settings in CLASSES:
                model = save(first, family, settings)
                name = settings["tokenizer_class"]
                # transformers 5.17 heeds this name, and later releases overrule it.
                is_misnamed = (family, name) == ("qwen3_5_text", "Qwen2TokenizerFast")
                corrected = {"tokenizer_class": "Qwen3_5Tokenizer"} if is_misnamed else {}
                right = AutoTokenizer.from_pretrained(save(second, family, settings | corrected))
                compare([f"--model={model}"], right, f"a {family} that names {name}")

        # A tokenizer in another folder is of that folder's family.
        for family, other in [("qwen2", "llama"), ("llama", "qwen2")]:
            model, given = save(first, family, CLASSES[2]), save(second, other, CLASSES[2])
            with served(f"--model={model}", f"--tokenizer={given}") as url:
                ids = AutoTokenizer.from_pretrained(given)(TEXT).input_ids
                tokens = post(f"{url}/tokenize", prompt=TEXT)["tokens"]
                expect(tokens, ids, f"the words of a {family} with the tokenizer of a {other}")
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
