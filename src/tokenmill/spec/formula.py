"""The formulas of spec files: Python's syntax for arithmetic, comparisons and conditions, and no more of it."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

MAX_LENGTH = 500
FUNCTIONS = ("config", "has", "lacks", "rows", "int", "len", "log", "largest", "at")

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that it overflows instead of taking for ever
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_PURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "len": len,
    "log": math.log,
    # GGUF gives many sizes either once or as a list by layer.
    "largest": lambda sizes: max(sizes) if isinstance(sizes, list) else sizes,
    "at": lambda sizes, layer: sizes[layer] if isinstance(sizes, list) else sizes,
}


class FormulaError(Exception):
    pass


def evaluate(formula: str, value_of: Callable[[str], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Arithmetic on None, which stands for a setting that is absent, gives None."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return value_of(name)
            case ast.UnaryOp(ast.Not(), operand):
                return not visit(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return _calculate(operator.sub, 0, visit(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _calculate(_ARITHMETIC[type(op)], visit(left), visit(right))
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return _COMPARISONS[type(op)](visit(left), visit(right))
            case ast.BoolOp(op, operands):
                for operand in operands:
                    if bool(result := visit(operand)) == isinstance(op, ast.Or):
                        break
                return result
            case ast.IfExp(condition, chosen, other):
                return visit(chosen if visit(condition) else other)
            case ast.Subscript(items, index):
                return visit(items)[visit(index)]
            case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
                return (_PURE_FUNCTIONS.get(name) or functions[name])(*map(visit, arguments))
        raise FormulaError(f"{ast.unparse(node)} is not allowed (the functions are {', '.join(FUNCTIONS)})")

    try:
        return visit(parse(formula))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormulaError(str(error)) from error


@lru_cache(maxsize=256)
def parse(formula: str) -> ast.expr:
    if len(formula) > MAX_LENGTH:
        raise FormulaError(f"it is longer than {MAX_LENGTH} characters")
    try:
        return ast.parse(" ".join(formula.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FormulaError("its syntax is wrong") from error


def _calculate(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if left is None or right is None:
        return None
    for operand in (left, right):
        if not isinstance(operand, int | float) or abs(operand) > 1e100:
            raise FormulaError(f"{operand!r:.40} is not a usable number")
    return operation(left, right)
