"""Saves a model with random weights, as the real tools save one.

transformers writes the safetensors. A GGUF file then comes from llama.cpp's converter, and from
`llama-quantize` if it is quantised. No engine is involved.
"""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from checkpoint import original_config, spread
from tokenizers import decoders, normalizers, processors

# The fewest tokens that hold every byte, an end token and some merges.
TOKENS = 272
END_TOKEN = "<|endoftext|>"
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
# The converter knows pre-tokenizers by the hashes of published vocabularies, and ours is not one.
PRE_TOKENIZERS = {"llama": "smollm", "mistral": "smollm", "granitemoe": "refact"}
PRE_TOKENIZERS |= dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "qwen2")


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def random_model(folder: Path, seed: int) -> Any:
    """The weights have all of F32's digits, so each type that they are saved in rounds them."""
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings
    torch.manual_seed(seed)
    model = kind.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        text_name = name.replace("model.language_model.", "model.")
        offset, scale = spread(text_name, weight, config.model_type.startswith("qwen3_5"))
        weight.uniform_(-1, 1).add_(offset).mul_(scale)
    return model


def byte_level_tokenizer() -> Any:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the rate of the other gate is then the rate that the gates state"] * 2
    tokenizer.train_from_iterator(
        text, vocab_size=TOKENS, special_tokens=[END_TOKEN], show_progress=False
    )
    return tokenizer


def byte_fallback_tokenizer() -> Any:
    """As Llama 2's is: it starts each text with a token and a space."""
    special = [END_TOKEN, "<s>", "<unk>"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("r", "a"), ("▁", "▁")]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theraé"]
    names += ["".join(pair) for pair in merges]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special)
    return tokenizer


def save_text_files(folder: Path, tokenizer_config: Any, generation_config: Any) -> None:
    # A published Qwen2 that names Llama's class still has a byte-level vocabulary.
    is_qwen2 = json.loads((folder / "config.json").read_text())["model_type"] == "qwen2"
    is_llama = tokenizer_config["tokenizer_class"].startswith("Llama") and not is_qwen2
    tokenizer = byte_fallback_tokenizer() if is_llama else byte_level_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", tokenizer_config | {"eos_token": END_TOKEN})
    write_json(folder / "generation_config.json", generation_config)


def save_tokenizer(folder: Path) -> None:
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    fast.save_pretrained(folder)


def convert(source: Path, target: Path, recipe: dict[str, Any], llama_cpp: Path) -> None:
    """`llama_cpp` is a copy of llama.cpp's source."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from gguf import GGUFWriter

    write_header = GGUFWriter.write_header_to_file

    def write_repadded_header(writer: Any, *arguments: Any, **keywords: Any) -> None:
        writer.add_custom_alignment(256)
        # Other tools add notes of their own, in types that the converter has no use for.
        for kind in ("uint8", "int8", "uint16", "int16", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(f"notes.{kind}", 1)
        write_header(writer, *arguments, **keywords)

    model_type = json.loads((source / "config.json").read_text())["model_type"]
    TextModel.get_vocab_base_pre = lambda *_: PRE_TOKENIZERS.get(model_type, "qwen35")
    sys.argv = ["", str(source), f"--outtype={recipe['dtype']}", f"--outfile={target}"]
    sys.argv.append(f"--model-name={target.stem}")
    if model_type.startswith("qwen3_5"):
        sys.argv.append("--no-mtp")
    chosen = write_repadded_header if recipe["repadded"] else write_header
    with mock.patch.object(GGUFWriter, "write_header_to_file", chosen):
        convert_hf_to_gguf.main()


def repad(file: Path) -> None:
    """The format lets a header have any length, and not every writer pads it to eight bytes."""
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end] + b" " * 4
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


def save_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)


def save_safetensors(folder: Path, recipe: dict[str, Any]) -> None:
    save_config(folder, recipe["config"])
    model = random_model(folder, recipe["seed"])
    types = TYPES.values() if recipe["mixes_types"] else [TYPES[recipe["dtype"]]]
    for weight, dtype in zip(model.parameters(), itertools.cycle(types)):
        weight.data = weight.data.to(dtype)
    if recipe["stores_tied_head"]:
        head = model.lm_head.weight.clone()
        head[-1] = 4 * head[-1].flip(0)
        model.lm_head.weight = torch.nn.Parameter(head)
    size = sum(weight.nbytes for weight in model.parameters())
    saves = [True] if recipe.get("was_sharded") else []
    for is_sharded in [*saves, recipe["sharded"]]:
        model.save_pretrained(
            folder,
            max_shard_size=size // 3 if is_sharded else 2 * size,
            save_original_format=not recipe.get("fused"),
        )
    if recipe["keeps_spelling"]:
        save_config(folder, {"architectures": [type(model).__name__], **recipe["config"]})
    save_tokenizer(folder)


def flat_importance(model: Path) -> Path:
    """Writes an importance matrix that favours no column. IQ3_XXS cannot be made without one."""
    from gguf import GGUFReader, GGUFWriter

    path = model.with_suffix(".imatrix")
    writer = GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in GGUFReader(model).tensors:
        columns, _, experts, *_ = [*map(int, tensor.shape), 1, 1]
        writer.add_tensor(f"{tensor.name}.in_sum2", torch.ones(experts, columns).numpy())
        writer.add_tensor(f"{tensor.name}.counts", torch.ones(experts, 1).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(program: str, whole: Path, target: Path, mix: str, exceptions: list[str]) -> None:
    flags = [word for rule in exceptions for word in ("--tensor-type", rule)]
    if any(rule.endswith("iq3_xxs") for rule in exceptions):
        flags += ["--imatrix", flat_importance(whole).name]
    command: list[Any] = [
        Path(program).absolute(),
        *flags,
        whole.absolute(),
        target.absolute(),
        mix,
    ]
    subprocess.run(command, check=True, cwd=whole.parent)


def save_gguf(folder: Path, recipe: dict[str, Any], tools: dict[str, str]) -> None:
    source = folder / "source"
    save_safetensors(source, recipe)
    whole = source / "model.gguf"
    target = folder / whole.name
    convert(source, whole, recipe, Path(tools["source"]))
    if quantisation := recipe["quantisation"]:
        quantise(tools["quantise"], whole, target, **quantisation)
    else:
        whole.rename(target)
    (source / "config.json").rename(original_config(target))
    shutil.rmtree(source)


def run(job: dict[str, Any]) -> None:
    folder, recipe = Path(job["folder"]), job["recipe"]
    if recipe["storage"] == "gguf":
        save_gguf(folder, recipe, job["llama_cpp"])
    elif recipe["storage"] == "seeded":
        save_config(folder, recipe["config"])
    else:
        save_safetensors(folder, recipe)
        if recipe["repadded"]:
            for file in folder.glob("*.safetensors"):
                repad(file)
    if text_files := recipe.get("text_files"):
        save_text_files(folder, **text_files)
