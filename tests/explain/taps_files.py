"""transformers as an engine that writes taps files, with a fault in one part."""

import sys

import torch
import transformers
from safetensors.torch import save_file

sys.path.insert(0, "oracles/python")
import taps  # noqa: E402

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "vocab_size": 101,
    "initializer_range": 0.15,
}
PROMPT_ROWS = 21
ROWS = 29


def saved_model(folder, family, dtype):
    config = transformers.AutoConfig.for_model(family, **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / family, dtype=dtype).model


def tapped(decoder):
    """The tensors of a taps file, from a prompt and then from one row at a time."""
    rows = {}

    def keep(name, tensor):
        rows.setdefault(name, []).append(tensor[0].clone())

    decoder.embed_tokens.register_forward_hook(lambda _, __, out: keep("embed", out))
    for index, layer in enumerate(decoder.layers):
        layer.post_attention_layernorm.register_forward_pre_hook(
            lambda _, given, index=index: keep(f"layers.{index}.mixer", given[0])
        )
        layer.register_forward_hook(lambda _, __, out, i=index: keep(f"layers.{i}.mlp", out))
    ids = torch.randint(SHAPE["vocab_size"], (ROWS,))
    cache = None
    for piece in [ids[:PROMPT_ROWS], *ids[PROMPT_ROWS:, None]]:
        cache = decoder(piece[None], past_key_values=cache, use_cache=True).past_key_values
    return {"input_ids": ids} | {name: torch.cat(pieces) for name, pieces in rows.items()}


def rotate_too_far(decoder, layer):
    def turn(_, given, named):
        cos, _ = named["position_embeddings"]
        angles = decoder.rotary_emb(cos, named["position_ids"] * 1.02)
        return given, named | {"position_embeddings": angles}

    decoder.layers[layer].self_attn.register_forward_pre_hook(turn, with_kwargs=True)


def check_blame(folder, explain, family, tensors, precision, place):
    save_file(tensors, folder / "taps.safetensors")
    found = explain(folder, f"--model={family}", "--taps=taps.safetensors")
    (compared,) = found["compared"]
    blamed = [(it["layer"], it["part"]) for it in compared["places"] if it["excess"]]
    if (compared["precision"], blamed, (found["layer"], found["part"])) != (
        precision,
        [place],
        place,
    ):
        sys.exit(f"a taps file with a fault at {place} in {precision} gave {found}")


def check_refusals(tensors, config):
    ids = tensors["input_ids"]
    embed = tensors["embed"]
    for change, words in [
        ({"layers.1.mlp": None}, "there is no `layers.1.mlp`"),
        ({"layers.3.mlp": embed}, "the model has 3 layers"),
        ({"embed": embed[1:]}, "`embed` has the shape [28, 60], and must have [29, 60]"),
        ({"embed": torch.stack([embed, embed])}, "save one sequence"),
        ({"embed": embed.int()}, "save it as a float type"),
        ({"input_ids": ids.float()}, "save it as an integer type"),
        ({"input_ids": ids[:0]}, "is empty"),
        ({"input_ids": ids - 200}, "outside the model's vocabulary of 101"),
    ]:
        changed = {name: it for name, it in (tensors | change).items() if it is not None}
        try:
            taps.checked(changed, config)
        except taps.BadInput as why:
            if words in str(why):
                continue
        sys.exit(f"a bad taps file was not refused with: {words}")


def check(folder, explain):
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()

    decoder = saved_model(folder, "llama", torch.float32)
    rotate_too_far(decoder, 1)
    tensors = tapped(decoder)
    check_refusals(tensors, decoder.config)
    # These have a batch dimension, and types that the engine did not compute in.
    loose = {name: it[None].double() for name, it in tensors.items()}
    loose["input_ids"] = tensors["input_ids"][None].to(torch.uint16)
    check_blame(folder, explain, "llama", loose, "f32", (1, "mixer"))

    decoder = saved_model(folder, "qwen3", torch.bfloat16)
    decoder.layers[2].mlp.register_forward_hook(lambda _, __, out: out * 1.05)
    check_blame(folder, explain, "qwen3", tapped(decoder), "bf16", (2, "mlp"))
