"""Parsing of numbers with thousands separators, exponents or the suffixes k and M."""

import re

_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}((,\d{3}){2,}(\.\d*)?|(,\d{3})+\.\d*|([ '\u00a0\u202f]\d{3})+(\.\d*)?)")
_EXPONENT_BY_SUFFIX = {"k": "e3", "K": "e3", "M": "e6"}


def parse_number(text: str) -> int | float:
    """Parse a number such as ``1e6``, ``1_000``, ``1,000,000``, ``50k`` or ``10M``.

    :raises ValueError: If ``text`` is not a number, or is ambiguous, as ``1,000`` is.
    """
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if _GROUPED_NUMBER.fullmatch(text):
        text = re.sub(r"[^\d.+-]", "", text)
    if text[-1:] in _EXPONENT_BY_SUFFIX:
        text = text[:-1] + _EXPONENT_BY_SUFFIX[text[-1]]
    try:
        return int(text)
    except ValueError:
        return float(text)
