"""What the checks of `serve` share: a running server, and a small model whose tokens are bytes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
VOCAB = 272
END = 257


def expect(found, wanted, what):
    if found != wanted:
        sys.exit(f"the client was misled about {what}: {found!r}, not {wanted!r}")


@contextlib.contextmanager
def served(*flags):
    """Yields the server's URL."""
    command = [os.environ["PROOFMARK_ENGINE"], "serve", "--backend=cpu", "--port=0", "--json"]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=log)
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
            if server.wait() != 0:
                log.seek(0)
                print(log.read(), file=sys.stderr)
    expect(server.returncode, 0, "the exit status")


def post(url, **body):
    try:
        return json.load(DIRECT.open(url, json.dumps(body).encode(), timeout=120))
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)


def write_json(path, content):
    path.write_text(json.dumps(content))


def byte_model(folder, **settings):
    """Writes a seeded Llama. `settings` go into its tokenizer_config.json."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "vocab_size": VOCAB,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "eos_token_id": END,
        "proofmark_seed": 1,
    }
    write_json(folder / "config.json", config)
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", usual | {"chat_template": "."} | settings)
    return folder
