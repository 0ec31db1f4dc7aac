"""A parser, without ``eval``, for RL Zoo's expressions such as ``dict(net_arch=[64], activation_fn=nn.ReLU)``."""

import ast
import operator
import re
import warnings
from typing import Any

from sb3_paper_algos.errors import InputError

MAX_CHARACTERS = 4096
MAX_DEPTH = 20
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_LITERALS = {"true": True, "false": False, "null": None, "none": None}


def parse_expression(text: str) -> Any:
    """Parse ``text`` into plain data. A name such as ``nn.ReLU`` stays a string, which the allow-list resolves."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the expression has {len(text)} characters, above the limit of {MAX_CHARACTERS}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return _evaluate_node(tree.body, 0)
    except InputError:
        raise
    except (SyntaxError, ArithmeticError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"cannot parse the expression {text[:80]!r} ({getattr(error, 'msg', error)})") from None


def _evaluate_node(node: ast.expr | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"the expression is nested more than {MAX_DEPTH} levels deep")

    def evaluate_child(child: ast.expr | None) -> Any:
        return _evaluate_node(child, depth + 1)

    match node:
        case ast.Constant(value) if value is None or isinstance(value, bool | int | float | str):
            return value
        case ast.List(items):
            return [evaluate_child(item) for item in items]
        case ast.Tuple(items):
            return tuple(evaluate_child(item) for item in items)
        case ast.Dict(keys, values):
            return _build_mapping([evaluate_child(key) for key in keys], [evaluate_child(value) for value in values])
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return _build_mapping(
                [keyword.arg for keyword in keywords], [evaluate_child(keyword.value) for keyword in keywords]
            )
        case ast.Call(ast.Name("int" | "float" as kind), [argument], []):
            return (int if kind == "int" else float)(evaluate_child(argument))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -evaluate_child(operand) if isinstance(sign, ast.USub) else +evaluate_child(operand)
        case ast.BinOp(left_node, op, right_node):
            left, right = evaluate_child(left_node), evaluate_child(right_node)
            if isinstance(left, int | float) and isinstance(right, int | float):
                if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](left, right)
                if isinstance(op, ast.Pow) and left > 0:
                    power = float(left) ** right  # a float overflows, whereas an integer power is unbounded
                    return int(power) if isinstance(left, int) and isinstance(right, int) and right >= 0 else power
            if (
                isinstance(op, ast.Mult)
                and isinstance(left, list | tuple)
                and isinstance(right, int)
                and len(str(left)) * right <= MAX_CHARACTERS
            ):
                return left * right
        case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
            return _LITERALS.get(name.lower(), name)
    source = "**" if node is None else ast.unparse(node)
    raise InputError(f"{source[:80]!r} is not allowed: expected numbers, strings, lists, tuples, dicts or class names")


def _build_mapping(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise InputError(f"{key!r} is given twice")
    return dict(zip(keys, values, strict=True))


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse RL Zoo's ``key:value`` arguments. A value that is not a valid expression stays a string."""
    keys, values = [], []
    for assignment in assignments:
        key, colon, text = assignment.partition(":")
        if not colon or not key or not text:
            raise InputError(f"{assignment!r} must be written key:value, with no space")
        keys.append(key)
        is_compound = bool(re.search(r"[(\[{'\"]", text))
        try:
            value = parse_expression(text)
            values.append(text if isinstance(value, tuple) and not is_compound else value)  # 0,99 is not a tuple
        except InputError as error:
            if is_compound:
                raise InputError(f"{key}: {error}") from None
            values.append(text)
    return _build_mapping(keys, values)
