"""Which shape key a column's name means."""

import functools
import re
import unicodedata

from tuner.workloads import shapes
from tuner_kernels import Template

# Other tools' names, without case or punctuation. Each counts only for a template that has the key.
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
_KEY_OF = {alias: key for key, aliases in _ALIASES.items() for alias in aliases.split()}

COUNTS = ("count", "counts", "calls", "frequency", "occurrences")
# Measurements, and what else the known formats record that has no bearing on a shape.
_HARMLESS = re.compile(
    r"|unnamed\d*|index|id|name|label|notes?|comments?|gfx|cunum|libtype|solidx|splitk|kernel(id|name)|errratio|bw|[um]s"
    r"|.*(tflops|gbs)(min|max)?|.+cv|datetime|runcounter|device|timing|stale|versions|best|default|measured|trials"
    r"|served"
)


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(folded(name)))


@functools.lru_cache(maxsize=1024)
def key_for(template: Template, name: str) -> str | None:
    keys = shapes.accepted(template)
    if exact := [key for key in keys if key.lower() == name.strip().lower()]:
        return exact[0]
    by_fold = {folded(key): key for key in keys}
    # A heading may explain itself, as in "M (tokens)".
    short = folded(re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", name))
    return by_fold.get(short) or by_fold.get(_KEY_OF.get(short, short))
