"""The operators of text pipelines, against ONNX Runtime."""

import numpy as np
import pytest

import nnjit
from tests.ml_writer import like_peer, node, side_by_side
from tests.onnx_writer import run

TEXTS = ["abc ab, É x_1?", "", "a.b-c\n", "é", "Ab\nab", "a", "]", "12\t3", "aab aBc", "-", "a\vb", "{,2}"]
PATTERNS = [
    *(
        r"\w+",
        r"\W",
        r"[a-zA-Z0-9_]+",
        r"\b\w\w+\b",
        r"a|ab|abc",
        r"\w+?",
        r"a?(ab)?c?",
        r"\S+\s",
        r"[^\d\s]+",
    ),
    *(r"\P{Ll}", r"[\p{Lu}\d]+", r"[[:alpha:]]+", r"[[:^alpha:]-]", r"[]a]", r"[^]a]+", r"[+--]"),
    *(r"(?i)é", r"a(?i)b(?-i:c)?", r"(?s)a.*", r"a.*", r"^\w+", r"(?m)^\w+$", r".*c$", r"\w\z", r"\Bb"),
    *(r"\Qa.b\E.*", r"\x{e9}|\x61\142", r"(?P<n>a){1,2}(?<m>b)", r"(?U)a+", r"{,2}", r"a\b|ab?c\b", r"a\sb"),
]


def tokenizer(**attributes):
    return node("Tokenizer", **{"mark": 0, "mincharnum": 1, "pad_value": "#", **attributes})


def test_patterns_mean_what_they_do_in_re2():
    nodes = [made for p in PATTERNS for made in (tokenizer(tokenexp=p), node("RegexFullMatch", pattern=p))]
    like_peer(nodes, x=np.array(TEXTS, object))


def test_tokenizers():
    nodes = [
        tokenizer(tokenexp=".", mark=1),
        tokenizer(separators=[""]),
        tokenizer(tokenexp="zzz", mark=1),
        tokenizer(tokenexp=r"\w+", mincharnum=2),
        tokenizer(tokenexp=r"a|\w\w", mincharnum=2),
        tokenizer(separators=[" ", "[.]", r"\?", ",| a"], mark=1),
        tokenizer(separators=["b+"], mincharnum=2),
    ]
    like_peer(nodes, x=np.array(TEXTS, object).reshape(-1, 2))


@pytest.mark.parametrize(
    "pattern", ["(", ")", "[a", "a\\", "*", "(?=a)", r"(a)\1", "[[:no:]]", "[z-a]", r"\p{Greek}"]
)
def test_a_pattern_that_cannot_be_read_is_refused(pattern):
    x = np.array(["a"], object)
    with pytest.raises(
        (nnjit.ModelError, nnjit.UnsupportedError), match=r"RegexFullMatch.*(pattern|expression)"
    ):
        run(side_by_side([node("RegexFullMatch", pattern=pattern)], x=x), x)


def ngram_counters(rng, kind, settings):
    grams = [np.unique(rng.integers(4, size=(3 * n, n)), axis=0) for n in (1, 2, 3)]
    pool, count = np.concatenate([part.ravel() for part in grams]), sum(map(len, grams))
    return [
        node(
            "TfIdfVectorizer",
            mode=mode,
            min_gram_length=shortest,
            max_gram_length=longest,
            max_skip_count=skip,
            ngram_counts=[0, grams[0].size, grams[0].size + grams[1].size],
            ngram_indexes=rng.permutation(count + 2)[:count].tolist(),
            weights=rng.normal(size=count).tolist(),
            **{f"pool_{kind}": pool.astype(str if kind == "strings" else int).tolist()},
        )
        for mode, shortest, longest, skip in settings
    ]


@pytest.mark.parametrize("shape", [(5, 12), (2, 0), (9,)])
def test_ngrams(rng, shape):
    settings = [("TF", 1, 1, 0), ("TFIDF", 1, 3, 0), ("IDF", 2, 3, 2), ("TF", 1, 2, 50)]
    x = rng.integers(5, size=shape, dtype=np.int32)
    like_peer(ngram_counters(rng, "int64s", settings), x=x)


def test_text_models_load_on_the_default_backends(rng):
    nodes = [tokenizer(tokenexp=r"\d"), *ngram_counters(rng, "strings", [("TF", 1, 2, 1)])]
    like_peer(nodes, backends=["cpu", "reference"], x=rng.integers(5, size=(3, 7)).astype(str).astype(object))
