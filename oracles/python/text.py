"""Captures a text pin from Hugging Face transformers: prompts, end tokens, and each token's text.

`proofmark oracle capture` runs this with a job on standard input. It writes `text.json` into the
job's folder. No engine is involved, and no weights are read.
"""

import hashlib
import json
import random
import sys
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download

TRIED_SEQUENCES = 2000


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    others = [*range(33), *range(127, 161), 173]
    spelt = {chr(byte): byte for byte in range(256) if byte not in others}
    return spelt | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


def pieces_of(tokenizer: Any) -> list[bytes]:
    """The bytes that each token adds to a text. A special token adds none."""
    decoder = json.loads(tokenizer.backend_tokenizer.to_str())["decoder"]
    is_byte_level = "ByteLevel" in json.dumps(decoder)
    alphabet = byte_alphabet()
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    vocabulary = tokenizer.get_vocab()
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for name, index in vocabulary.items():
        if index in special:
            continue
        if not is_byte_level:
            pieces[index] = name.replace("\u2581", " ").encode()
        elif all(character in alphabet for character in name):
            pieces[index] = bytes(alphabet[character] for character in name)
        else:
            pieces[index] = name.encode()
    return pieces


def drops_first_space(tokenizer: Any, pieces: list[bytes]) -> bool:
    """The verifier makes text by joining pieces, so that must be how transformers decodes."""
    generator = random.Random(0)
    ids = range(len(pieces))
    sequences = [[index] for index in ids]
    sequences += [generator.choices(ids, k=8) for _ in range(TRIED_SEQUENCES)]
    decoded = tokenizer.batch_decode(
        sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    joined = [b"".join(pieces[at] for at in each).decode(errors="replace") for each in sequences]
    if decoded == joined:
        return False
    # A decoder with byte fallback spoils a whole run of bytes for one that is out of place.
    if decoded == [text.removeprefix(" ") for text in joined] and "<0x80>" not in tokenizer.vocab:
        return True
    sys.exit("this tokenizer's text is not its tokens' bytes in a row, so it can have no text pin")


def end_tokens(source: Path) -> list[int]:
    configs = [transformers.AutoConfig.from_pretrained(source)]
    configs.append(configs[0].get_text_config())
    if (source / "generation_config.json").exists():
        configs.append(transformers.GenerationConfig.from_pretrained(source))
    fields = [getattr(config, "eos_token_id", None) for config in configs]
    lists = [field if isinstance(field, list) else [field] for field in fields]
    return sorted({index for each in lists for index in each if index is not None and index >= 0})


def prompt_ids(tokenizer: Any, request: dict[str, Any], chat: dict[str, Any] | None) -> Any:
    if chat is None:
        return request.get("prompt_ids") or tokenizer(request["prompt"]).input_ids
    return tokenizer.apply_chat_template(
        chat["messages"], add_generation_prompt=True, return_dict=True, **chat["variables"]
    )["input_ids"]


def main() -> None:
    job = json.load(sys.stdin)
    source = Path(job["model"])
    if job["revision"] is not None:
        patterns = ["*.json", "*.jinja"]
        source = Path(
            snapshot_download(job["model"], revision=job["revision"], allow_patterns=patterns)
        )
    for name, digest in job["files"].items():
        if hashlib.sha256((source / name).read_bytes()).hexdigest() != digest:
            sys.exit(f"{source / name} is not the file that the spec pins")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    pieces = pieces_of(tokenizer)
    requests = enumerate(job["requests"])
    truth = {
        "tool": f"transformers {transformers.__version__}",
        "end_tokens": end_tokens(source),
        "chat_end_token": tokenizer.eos_token_id,
        "prompts": [prompt_ids(tokenizer, it, job["chats"].get(str(at))) for at, it in requests],
        "pieces": [list(piece) for piece in pieces],
        "drops_first_space": drops_first_space(tokenizer, pieces),
    }
    (Path(job["out"]) / "text.json").write_text(json.dumps(truth))


if __name__ == "__main__":
    main()
