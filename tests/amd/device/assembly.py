"""Reading the assembly text that the compiler prints for a kernel."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Instruction(NamedTuple):
    opcode: str  # without the suffix that names its encoding
    operands: tuple[str, ...]
    modifiers: dict
    text: str


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


@dataclass(frozen=True)
class Program:
    name: str
    instructions: list[Instruction]
    labels: dict[str, int]
    settings: dict[str, int]  # the `.amdhsa_` lines
    arguments: list[Argument]


def parse_instruction(text):
    opcode, *words = re.sub(r"\([^)]*\)", lambda group: group[0].replace(" ", ""), text).split()
    if opcode == "s_waitcnt":
        return Instruction(opcode, (), {key: int(count) for key, count in re.findall(r"(\w+)\((\d+)\)", text)}, text)
    # Operands have commas between them, and modifiers follow without.
    count = 0 if opcode in ("buffer_inv", "buffer_wbl2") else 1 + sum(word.endswith(",") for word in words)
    operands = tuple(word.rstrip(",") for word in words[:count])
    modifiers = {key: _value(value) for key, _, value in (word.partition(":") for word in words[count:])}
    return Instruction(re.sub(r"_(e32|e64|sdwa|dpp|e64_dpp)$", "", opcode), operands, modifiers, text)


def _value(text):
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.match(r"-?\d", text) else text


def parse(assembly, name):
    """The kernel `name`, of the one or more in the text."""
    body, _, rest = assembly.partition(f"\n{name}:")[2].partition(f".amdhsa_kernel {name}\n")
    instructions, labels = [], {}
    for line in body.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))
    settings = re.findall(r"\.amdhsa_(\w+) (\d+)\n", rest.partition(".end_amdhsa_kernel")[0])
    metadata = next(entry for entry in rest.split("- .agpr_count")[1:] if re.search(rf"\.name: +{name}\n", entry))
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", metadata)
    return Program(
        name,
        instructions,
        labels,
        {key: int(value) for key, value in settings},
        [Argument(int(offset), int(size), kind) for offset, size, kind in arguments],
    )
