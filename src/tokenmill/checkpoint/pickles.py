"""Reads a pickle as data. Unlike Python's own unpickler, it imports nothing and calls only the caller's stand-ins."""

import pickletools
from collections.abc import Callable, Mapping
from typing import IO, Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING"}  # Python 2 wrote these.
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_INSTRUCTIONS = 1 << 23  # A tensor takes about 40.


class ForbiddenNameError(Exception):
    """The pickle refers to something that is not among the stand-ins."""


def read_pickle(stream: IO[bytes], stand_ins: Mapping[str, Any], resolve: Callable[[Any], Any]) -> Any:
    """Reads one pickle. `stand_ins` replace the names it may use, and `resolve` its references to outside data.

    Damage raises ValueError, TypeError, LookupError or AttributeError.
    """
    machine = _Machine(stand_ins, resolve)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > _MAX_INSTRUCTIONS:
            raise ValueError(f"its pickle has more than {_MAX_INSTRUCTIONS:,} instructions")
        machine.run(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, stand_ins: Mapping[str, Any], resolve: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._stand_ins = stand_ins
        self._resolve = resolve

    def run(self, instruction: str, argument: Any) -> None:
        match instruction:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "BUILD":
                self.stack.pop()  # This drops an object's attributes, such as a state dict's _metadata.
            case "APPEND" | "APPENDS":
                items = self._pop(1 if instruction == "APPEND" else None)
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if instruction == "SETITEM" else None)
                self.stack[-1].update(pairs_to_dict(zip(items[::2], items[1::2], strict=True)))
            case _:
                self.stack.append(self._value(instruction, argument))

    def _value(self, instruction: str, argument: Any) -> Any:
        match instruction:
            case _ if instruction in _LITERALS:
                return argument
            case _ if instruction in _CONSTANTS:
                return _CONSTANTS[instruction]
            case _ if instruction == "TUPLE" or instruction in _TUPLE_SIZES:
                return tuple(self._pop(_TUPLE_SIZES.get(instruction)))
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "BINPERSID":
                return self._resolve(self.stack.pop())
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                name = ".".join(argument.split(" ") if argument else self._pop(2))
                if name not in self._stand_ins:
                    raise ForbiddenNameError(name)
                return self._stand_ins[name]
            case "REDUCE":
                stand_in, arguments = self._pop(2)  # Nothing but a stand-in is callable.
                return stand_in(*arguments)
        raise ValueError(f"its pickle uses the instruction {instruction}, which weights do not need")

    def _pop(self, count: int | None) -> list[Any]:
        """Removes and returns the top `count` values, or those above the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle takes more values than it has made")
        values = self.stack[start:]
        del self.stack[start:]
        return values


def pairs_to_dict(pairs: Any = ()) -> dict[str, Any]:
    """Keeps string keys only: hashing a deeply nested tuple overflows the C stack."""
    return {key: value for key, value in pairs if isinstance(key, str)}
