"""Values as spreadsheets and people write them."""

import re
import unicodedata
from typing import Any

from tuner.errors import BadInput
from tuner_kernels import Key

_FLAGS = dict.fromkeys(("yes", "y", "on", "t"), "1") | dict.fromkeys(("no", "n", "off", "f", "none"), "0")
_GROUPED = re.compile(r"[1-9]\d{0,2}([ ,.'\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")


def bare(text: str) -> str:
    """Without padding, and the marks that keep a spreadsheet from converting it."""
    return re.sub(r"""^(?:=?"(.*)"|'(.*?)'?)$""", r"\1\2", unicodedata.normalize("NFKC", text).strip()).strip()


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d ,.'\u2019_]*([eE][-+]?\d+)?", bare(text)))


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def plain(name: str, key: Key, value: Any, delimiter: str) -> Any:
    """The value as --shape would take it."""
    if isinstance(value, list) and key.type is str and all(isinstance(each, int) for each in value):
        return "/".join(map(str, value))
    if isinstance(value, list | tuple):
        raise BadInput(f"{name} holds several values: give each shape a row of its own")
    if not isinstance(value, str):
        return value
    text = bare(value)
    if key.type is str:
        return text
    if key.type is bool or set(key.choices) == {0, 1}:
        text = _FLAGS.get(text.lower(), text)
    if key.type is float and text.endswith("%") and is_number(text[:-1]):
        return float(_number(name, text[:-1].strip(), False, delimiter)) / 100
    return _number(name, text, key.type is not float, delimiter) if is_number(text) else text


def _number(name: str, text: str, whole: bool, delimiter: str) -> str:
    if delimiter == "," and re.fullmatch(r"0\d\d", text):
        raise BadInput(f"{name}={text} looks like the end of a number that a comma split: remove the comma or the zero")
    if found := re.fullmatch(r"[1-9]\d{0,2}([.,])(\d{3})", text):
        # Semicolons separate cells where the comma is the decimal mark.
        decimal = not whole or (delimiter == ";" and found[2] == "000")
        if whole if found[1] == "." else decimal:
            digits = text.replace(found[1], "")
            raise BadInput(f"{name}={text} could be {digits} or {int(digits) / 1000:g}: write it as one of those")
        return text.replace(",", "")
    if found := _GROUPED.fullmatch(text):
        text = text.replace(found[1], "")
    text = text.replace(",", ".")
    if whole and (found := re.fullmatch(r"\d\.(\d+)[eE]\+?(\d{1,3})", text)) and len(found[1]) < int(found[2]):
        raise BadInput(f"{name}={text} may have been rounded by a spreadsheet: write all its digits")
    return text
