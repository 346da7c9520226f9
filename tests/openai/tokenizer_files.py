"""Tokens and texts against `AutoTokenizer`, wherever a checkpoint's files put their settings."""

import tempfile
from pathlib import Path

from serving import byte_model, expect, post, served, write_json
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

TEXT = "a <|turn|> b  1<plan> a</s>a <pad><unk> <s> a"
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}{{ turn_token }}"
TOOLS = [{"type": "function", "function": {"name": "wait"}}]


def token(content, special=True, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, "special": special} | usual | flags


def listed(*tokens):
    all_tokens = [token("<s>"), token("</s>"), *tokens]
    return {"added_tokens_decoder": {str(256 + at): it for at, it in enumerate(all_tokens)}}


def with_digits_apart():
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [("Ġ", "Ġ")]))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {name: at for at, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(names[:3])
    return tokenizer


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
NAMED = [{"name": "default", "template": "d"}, {"name": "tool_use", "template": "t{{ tools }}"}]
# Each has the settings of tokenizer_config.json, and the other files.
CASES = [
    (listed(token("<|turn|>", lstrip=True, rstrip=True), token("<plan>", False)), {}),
    (listed(token("<|turn|>", False)) | {"eos_token": "<|turn|>"}, {}),
    ({"pad_token": "<pad>", "turn_token": "<|turn|>", "additional_special_tokens": ["<plan>"]}, {}),
    ({"extra_special_tokens": {"turn_token": "<|turn|>"}, "unk_token": "<unk>"}, {}),
    ({"pad_token": token("<pad>", lstrip=True) | {"__type": "AddedToken"}}, {}),
    ({"split_special_tokens": True, "add_bos_token": True}, {}),
    ({}, {"special_tokens_map.json": {"eos_token": token("<|turn|>"), "pad_token": "<pad>"}}),
    (listed(), {"special_tokens_map.json": {"eos_token": "<|turn|>"}}),
    ({"pad_token": "<plan>"}, {"added_tokens.json": {"<plan>": 259, "<|turn|>": 258}}),
    ({"chat_template": NAMED}, {}),
    ({}, {"chat_template.jinja": "d", "additional_chat_templates/tool_use.jinja": "t{{ tools }}"}),
    ({}, {"tokenizer.json": with_digits_apart()}),
    ({"tokenizer_class": "GPT2Tokenizer"}, {"tokenizer.json": with_digits_apart()}),
    (LLAMA, {"tokenizer.json": sentencepiece()}),
    (LLAMA | {"legacy": True}, {"tokenizer.json": sentencepiece()}),
    (LLAMA | {"add_prefix_space": False}, {"tokenizer.json": sentencepiece()}),
]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, Tokenizer):
        content.save(str(path))
    elif isinstance(content, str):
        path.write_text(content)
    else:
        write_json(path, content)


def check(url, tokenizer, case):
    ids = tokenizer(TEXT).input_ids
    expect(post(f"{url}/tokenize", prompt=TEXT)["tokens"], ids, f"the tokens of {case}")
    echoed = post(f"{url}/v1/completions", prompt=ids, max_tokens=0, echo=True)["choices"][0]
    expect(echoed["text"], tokenizer.decode(ids, skip_special_tokens=True), f"the text of {case}")
    messages = [{"role": "user", "content": TEXT}]
    for tools in (None, TOOLS):
        body = {"messages": messages, "tools": tools, "tool_choice": "none", "max_tokens": 1}
        answer = post(f"{url}/v1/chat/completions", **body, return_token_ids=True)
        wanted = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
        expect(answer.get("prompt_token_ids", answer), wanted["input_ids"], f"a chat of {case}")


def main():
    for number, (settings, files) in enumerate(CASES):
        with tempfile.TemporaryDirectory() as folder:
            model = byte_model(Path(folder), **{"chat_template": TEMPLATE} | settings)
            for name, content in files.items():
                write(model / name, content)
            with served(f"--model={model}") as url:
                check(url, AutoTokenizer.from_pretrained(model), f"case {number}")
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
