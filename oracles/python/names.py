"""Names a pin's tokens, for a server that knows them only by their text."""

from collections import Counter
from typing import Any

Ids = list[int]


def spellings(tokenizer: Any, token: int) -> list[str]:
    """Its text, then its piece. A special token has none, and nor has part of a character."""
    # Alone, a SentencePiece token would lose its leading space.
    letter = tokenizer("a", add_special_tokens=False).input_ids
    before, after = (
        tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (letter, [*letter, token])
    )
    text = after[len(before) :]
    if not text or "\N{REPLACEMENT CHARACTER}" in text:
        return []
    return [text, tokenizer.convert_ids_to_tokens(token)]


def round_trip(tokenizer: Any, prompt: str, output: Ids, names: dict[int, list[str]]) -> int:
    """How many output tokens come back as themselves when their text follows the prompt."""
    ids, longest = tokenizer(prompt).input_ids, 0
    for count, token in enumerate(output, 1):
        if not names[token]:
            break
        prompt += names[token][0]
        if tokenizer(prompt).input_ids == ids + output[:count]:
            longest = count
    return longest


def of_pin(
    tokenizer: Any, requests: list[dict[str, Any]], outputs: list[Ids], pinned: Ids
) -> dict[str, Any]:
    names = {token: spellings(tokenizer, token) for token in sorted(set(pinned))}
    # A listing by text cannot tell a byte's token from the ordinary one of the same letter.
    uses = Counter(spelt[0] for spelt in names.values() if spelt)
    names = {
        token: spelt if spelt and uses[spelt[0]] == 1 else [] for token, spelt in names.items()
    }
    round_trips = [
        round_trip(tokenizer, request["prompt"], output, names) if "prompt" in request else 0
        for request, output in zip(requests, outputs, strict=True)
    ]
    return {"spellings": names, "round_trips": round_trips}
