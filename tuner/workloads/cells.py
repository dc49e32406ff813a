"""Interprets column names and cell values as spreadsheets, people and other tools write them."""

import functools
import re
import unicodedata
from typing import Any

from tuner.errors import BadInput
from tuner.files import UNDECODABLE
from tuner.workloads import shapes
from tuner_kernels import Key, Template

# Other tools' names for our shape keys, without case or punctuation. Each applies only if the template has that key.
_ALIASES = {
    "b": "z batch batchsize bs batchcount",
    "h": "hq heads nheads numheads qheads numqheads nheadsq numattentionheads",
    "hkv": "hk kvheads nkvheads numkvheads nheadsk nheadskv numkeyvalueheads",
    "s": "nctx seq seqlen seqlength sequencelength",
    "sq": "nctxq seqlenq qlen",
    "sk": "nctxk nctxkv skv seqlenk seqlenkv kvlen",
    "d": "dhead dheadqk headdim headsize hdim",
    "dv": "dheadv headdimv vheaddim",
    "causal": "iscausal",
    "window": "slidingwindow",
    "page": "pagesize",
    "bias": "hasbias usebias",
    "act": "activation",
    "dtype": "datatype precision indtype inputdtype qdtypew",
    "out": "outdtype outputdtype otype",
    "scales": "scaleab",
}
_KEY_OF_ALIAS = {alias: key for key, aliases in _ALIASES.items() for alias in aliases.split()}

_MAX_NAME_LENGTH = 200

COUNT_COLUMNS = ("count", "counts", "calls", "frequency", "occurrences")
_IGNORABLE_COLUMN = re.compile(
    r"|unnamed\d*|index|id|name|label|notes?|comments?|gfx|cunum|libtype|solidx|splitk|kernel(id|name)|errratio|bw|[um]s"
    r"|.*(tflops|gbs)(min|max)?|.+cv|datetime|runcounter|device|timing|stale|versions|best|default|measured|trials"
    r"|served"
)

_FLAG_WORDS = dict.fromkeys(("yes", "y", "on", "t"), "1") | dict.fromkeys(("no", "n", "off", "f", "none"), "0")
_WITH_THOUSANDS_MARKS = re.compile(r"[1-9]\d{0,2}([ ,.'\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Returns a column name in lower case, without spaces or punctuation: `Head_Dim` becomes `headdim`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def is_ignorable(name: str) -> bool:
    """Returns whether a column is known to hold a measurement or a label, and so can be ignored without a note."""
    return bool(_IGNORABLE_COLUMN.fullmatch(normalize_name(name)))


@functools.lru_cache(maxsize=1024)
def key_for(template: Template, name: str) -> str | None:
    """Returns the template's shape key that a column name refers to, if any."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    keys = shapes.accepted(template)
    if exact := [key for key in keys if key.lower() == name.strip().lower()]:
        return exact[0]
    normalized = {normalize_name(key): key for key in keys}
    # Drop an explanation in brackets, as in "M (tokens)".
    short = normalize_name(re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", name))
    return normalized.get(short) or normalized.get(_KEY_OF_ALIAS.get(short, short))


def unquote(text: str) -> str:
    """Strips padding, and the quoting that makes a spreadsheet treat a cell as text: `="16"` or `'16`."""
    return re.sub(r"""^(?:=?"(.*)"|'(.*?)'?)$""", r"\1\2", unicodedata.normalize("NFKC", text).strip()).strip()


def is_number(text: str) -> bool:
    """Returns whether a cell looks like a number, with any thousands or decimal marks."""
    return bool(re.fullmatch(rf"[-+]?\d[\d ,.'\u2019_{UNDECODABLE}]*([eE][-+]?\d+)?", unquote(text)))


def is_blank(value: Any) -> bool:
    """Returns whether a cell or JSON field is empty."""
    return value is None or (isinstance(value, str) and not value.strip())


def normalize_value(name: str, key: Key, value: Any, delimiter: str) -> Any:
    """Converts a cell or JSON value to the form that `--shape` takes. Raises BadInput if it is ambiguous."""
    if isinstance(value, list) and key.type is str and all(isinstance(each, int) for each in value):
        return "/".join(map(str, value))
    if isinstance(value, list | tuple):
        raise BadInput(f"{name} holds several values: give each shape a row of its own")
    if not isinstance(value, str):
        return value
    text = unquote(value)
    if key.type is str:
        if UNDECODABLE in text:
            raise BadInput(f"{name}={text} has a character that is not UTF-8: save the file as UTF-8")
        return text
    # Excel's plain CSV has non-ASCII padding and, in the locales that use semicolons, non-ASCII thousands marks.
    text = (text.replace(UNDECODABLE, " ") if delimiter == ";" else text).strip(f" {UNDECODABLE}")
    if key.type is bool or set(key.choices) == {0, 1}:
        text = _FLAG_WORDS.get(text.lower(), text)
    if key.type is float and text.endswith("%") and is_number(text[:-1]):
        return float(_normalize_number(name, text[:-1].strip(), False, delimiter)) / 100
    return _normalize_number(name, text, key.type is not float, delimiter) if is_number(text) else text


def _normalize_number(name: str, text: str, integer: bool, delimiter: str) -> str:
    """Removes thousands marks and turns a decimal comma into a point, unless the number could be read two ways."""
    if delimiter == "," and re.fullmatch(r"0\d\d", text):
        raise BadInput(f"{name}={text} looks like the end of a number that a comma split: remove the comma or the zero")
    if found := re.fullmatch(r"[1-9]\d{0,2}([.,])(\d{3})", text):
        # Files with semicolons come from locales where the comma is the decimal mark.
        comma_may_be_decimal = not integer or (delimiter == ";" and found[2] == "000")
        if integer if found[1] == "." else comma_may_be_decimal:
            digits = text.replace(found[1], "")
            raise BadInput(f"{name}={text} could be {digits} or {int(digits) / 1000:g}: write it as one of those")
        return text.replace(",", "")
    if found := _WITH_THOUSANDS_MARKS.fullmatch(text):
        text = text.replace(found[1], "")
    text = text.replace(",", ".")
    if integer and (found := re.fullmatch(r"\d\.(\d+)[eE]\+?(\d{1,3})", text)) and len(found[1]) < int(found[2]):
        raise BadInput(f"{name}={text} may have been rounded by a spreadsheet: write all its digits")
    return text
