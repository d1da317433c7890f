"""A tool, for `--tools examples/calculator.py:calculator`.

The model chooses the expression, so it is parsed and never given to `eval`. It has no powers, which could take forever.
"""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> float:
    """Evaluate an arithmetic expression.

    Args:
        expression: Numbers with +, -, *, / and brackets.
    """
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")
