"""CLIP's byte-pair encoding. The merge table is read from the OpenCLIP package and cached."""

import functools
import gzip
import html
import importlib.metadata
from collections.abc import Sequence

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from ovs_jax.core.checksums import read_entry, write_entry
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import get_cache_directory
from ovs_jax.core.types import Int, ndarray

START, END, LENGTH = 49406, 49407, 77

_WORD_PATTERN = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_WORD_END = "</w>"
_MERGES_PATH = "open_clip/bpe_simple_vocab_16e6.txt.gz"


def _build_tokenizer() -> Tokenizer:
    """Assigns ids to the bytes, then to the word-final bytes, then to the merges."""
    try:
        package = importlib.metadata.distribution("open_clip_torch")
    except ImportError as error:
        raise UserError(
            'CLIP\'s vocabulary is not cached and requires OpenCLIP. Run: pip install ".[convert]"'
        ) from error
    with gzip.open(str(package.locate_file(_MERGES_PATH)), "rt", encoding="utf-8") as file:
        _version, *lines = file
    tokens = [
        x + end for end in ("", _WORD_END) for x in sorted(pre_tokenizers.ByteLevel.alphabet())
    ]
    merges = [(a, b) for a, b in map(str.split, lines[: START - len(tokens)])]
    ids = {token: i for i, token in enumerate([*tokens, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(ids, merges, end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD_PATTERN), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


@functools.cache
def _load_tokenizer() -> Tokenizer:
    if (content := read_entry(path := get_cache_directory("tokenizers") / "clip")) is None:
        write_entry(path, content := _build_tokenizer().to_str().encode())
    return Tokenizer.from_buffer(content)


def tokenize(prompts: Sequence[str], padding: int) -> Int[ndarray, "prompts 77"]:
    """Returns token ids, padded with the id `padding`. A truncated prompt still ends in `END`."""
    import ftfy

    tokens = np.full((len(prompts), LENGTH), padding, np.int32)
    for prompt, row in zip(prompts, tokens, strict=True):
        text = html.unescape(html.unescape(ftfy.fix_text(prompt))).lower()
        ids = [START, *_load_tokenizer().encode(" ".join(text.split())).ids[: LENGTH - 2], END]
        row[: len(ids)] = ids
    return tokens
