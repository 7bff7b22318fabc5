"""The table of opcodes. An instruction is translated once, to a function of the wave: its step."""

import re
from functools import cache

BARRIER, END = "at a barrier", "ended"  # a step returns one of these, a label to go to, or None

_TABLE = []


class Unknown(NotImplementedError):
    """The device never guesses what an instruction does."""


def opcode(pattern, modifiers=""):
    """Registers `translate(instruction, *the pattern's groups)`, which knows these modifiers and no others."""

    def register(translate):
        _TABLE.append((re.compile(pattern), set(modifiers.split()), translate))
        return translate

    return register


def any_of(names):
    """A pattern's group."""
    return f"({'|'.join(names)})"


@cache
def _look_up(name):
    for pattern, modifiers, translate in _TABLE:
        if match := pattern.fullmatch(name):
            return translate, match.groups(), modifiers
    raise Unknown(f"{name} is not in the table of opcodes")


def translate(instruction):
    translate, groups, known = _look_up(instruction.opcode)
    if unknown := instruction.modifiers.keys() - known:
        raise Unknown(f"{instruction.opcode} is not in the table with {', '.join(sorted(unknown))}")
    return translate(instruction, *groups)


def require(condition, instruction):
    """For the forms of an opcode that are not modelled."""
    if not condition:
        raise Unknown(f"the table does not know this form: {instruction.text}")
