"""What the words in a layer's name say, in any model. Only suggestions rest on this."""

import difflib
import functools
import re

from jinit._checkpoints.names import Run, key_of

# In the order in which they usually run.
_MEANINGS = {
    "token": "wte|tok|tokens?|words?|vocab|shared",
    "position": "wpe|pos|positions?|positional",
    "embedding": "wte|wpe|emb|embeds?|embedder|embeddings?",
    "encoder": "enc|encoder",
    "decoder": "dec|decoder",
    "attention": "att|attn|attention|mha|before",
    "cross": "cross",
    "query": "q|wq|query|queries",
    "key": "k|wk|keys?",
    "value": "v|wv|values?",
    "mlp": "mlp|ff|ffn|ffw|feedforward|intermediate|after",
    "gate": "gate|gating",
    "up": "up|wi|intermediate|expand",
    "norm": "ln|bn|gn|.*norm",
    "down": "down",
    "output": "o|wo|out|output",
    "shortcut": "downsample|shortcut|skip",
    "reverse": "reverse|backward|bwd|bw",
    "final": "f|final|last",
    "head": "head|classifier|logits|lm",
}
_PHRASES = {
    "post_?(self_)?att(entio)?n": "mlp",
    "input_(layer_?)?norm": "attention_norm",
    "(encoder|enc_dec)_att(entio)?n": "cross_attention",
    "feed_forward|dense_relu_dense": "mlp",
    "multi_head(_dot_product)?|(layer|batch|group|rms)_(?=norm)": "",
    "token_type": "type",
}
_EMPTY = re.compile(
    "proj|projection|dense|linear|lin|layers?|blocks?|model|self|h|c|forward"
)
# A layer is at most one of each.
_RIVALS = (
    {"query", "key", "value", "output"},
    {"gate", "up", "down"},
    {"up", "output"},
    {"attention", "mlp"},
    {"encoder", "decoder"},
    {"token", "position", "type"},
)
_RANKS = {meaning: rank for rank, meaning in enumerate(_MEANINGS)}
_Order = tuple[int, tuple[tuple[int, str], ...]]


@functools.lru_cache(maxsize=4096)
def _words(segment: str) -> frozenset[str]:
    text = re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])", "_", segment).lower()
    for phrase, plain in _PHRASES.items():
        text = re.sub(phrase, plain, text)
    found = set()
    for word in re.findall("[a-z]+", text):
        meanings = {key for key, each in _MEANINGS.items() if re.fullmatch(each, word)}
        found |= meanings or (set() if _EMPTY.fullmatch(word) else {word})
    return frozenset(found)


def words_of(run: Run) -> frozenset[str]:
    return frozenset().union(*map(_words, run))


@functools.lru_cache(maxsize=4096)
def _order_of(segment: str) -> _Order:
    words = {"cross"} & _words(segment) or _words(segment)
    ranks = (_RANKS[word] for word in words if word in _RANKS)
    tokens = tuple(
        (token, "") if isinstance(token, int) else (-1, token)
        for token in key_of((segment,))
    )
    return min(ranks, default=_RANKS["norm"]), tokens


def running_order(run: Run) -> list[_Order]:
    """A sort key. Files keep no order, so names must stand in for it."""
    return list(map(_order_of, run))


@functools.lru_cache(maxsize=4096)
def likeness(ours: frozenset[str], theirs: frozenset[str]) -> float:
    """From 1 for the same words, to below 0 for words that exclude one another."""
    shared = len(ours & theirs) / max(len(ours | theirs), 1)
    clashes = sum(
        bool(ours & each and theirs & each and not ours & theirs & each)
        for each in _RIVALS
    )
    return shared - clashes / 2


@functools.lru_cache(maxsize=4096)
def spelled_alike(ours: Run, theirs: Run) -> float:
    first, second = (re.sub(r"[\d_]", "", "".join(run)) for run in (ours, theirs))
    return difflib.SequenceMatcher(None, first.lower(), second.lower()).ratio()
