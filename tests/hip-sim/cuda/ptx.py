"""Turns the inline PTX of a preprocessed kernel into calls of the functions in `ptx.h`."""

import re
import sys

START = re.compile(r"\basm\s*(?:volatile\s*)?\(")
STRING = r'"([^"]*)"'
TEXT = re.compile(rf"\s*(?:{STRING}\s*)+")
OPERAND = re.compile(rf"{STRING}\s*\(")


def closing(source: str, start: int) -> int:
    """Returns where the parenthesis that opened just before `start` closes."""
    depth = 1
    for token in re.compile(rf"{STRING}|[()]").finditer(source, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    sys.exit("a parenthesis of an `asm` statement is never closed")


def translate_instruction(text: str, operands: list[str]) -> str:
    if found := re.fullmatch(r"\.reg \.pred (\w+)", text):
        return f"bool {found[1]};"
    if found := re.fullmatch(r"(\w+): (.*)", text):
        return f"{found[1]}: {translate_instruction(found[2], operands)}"
    if found := re.fullmatch(r"@(!?\w+) bra (\w+)", text):
        return f"if ({found[1]}) goto {found[2]};"
    opcode, _, arguments = text.partition(" ")
    # One template serves a group product of any width.
    name = re.sub(r"m64n(\d+)(.*)", r"m64n\2<\1>", re.sub(r"\W+", "_", opcode))
    arguments = re.sub(r"\{(.*?)\}", r"ptx::list(\1)", re.sub(r"\[|\]|^_,", "", arguments))
    arguments = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], arguments)
    return f"ptx::{name}({arguments});"


def translate_statement(body: str) -> str:
    """`body` is what stands in the parentheses of an `asm` statement."""
    # The preprocessor says where it is, in lines of its own.
    body = re.sub(r"(?m)^#.*", "", body)
    strings = TEXT.match(body)
    if not strings:
        sys.exit(f"an `asm` statement has no text: {body}")
    text = "".join(re.findall(STRING, strings[0]))
    # A predicate must not hide a variable of the same name from the operands.
    for predicate in re.findall(r"\.pred (\w+)", text):
        text = re.sub(rf"\b{predicate}\b", f"predicate_{predicate}", text)
    starts = [found.end() for found in OPERAND.finditer(body, strings.end())]
    operands = [f"({body[start : closing(body, start)]})" for start in starts]
    instructions = [piece.strip() for piece in text.strip("{ }").split(";")]
    calls = [translate_instruction(piece, operands) for piece in instructions if piece]
    return "({ " + " ".join(calls) + " ; })"


def main() -> None:
    source = sys.stdin.read()
    done = 0
    while found := START.search(source, done):
        end = closing(source, found.end())
        sys.stdout.write(
            source[done : found.start()] + translate_statement(source[found.end() : end])
        )
        done = end + 1
    sys.stdout.write(source[done:])


if __name__ == "__main__":
    main()
