"""The demo model's language: its tokenizer, and varied captions for each subject."""

import random
import string

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from benchmarks.demo.clips import COLOURS, DIRECTIONS, SHAPES, SUBJECTS, prompt

MAX_TOKENS = 32
KEYWORDS = (*COLOURS, *SHAPES, *DIRECTIONS)
TEMPLATES = (
    "a {colour} {shape} moving {direction}",
    "{colour} {shape} {direction}",
    "the {colour} {shape} moves to the {direction}",
    "a video of a {colour} {shape} going {direction}",
    "moving {direction}, a {shape} that is {colour}.",
)
OTHER_WORDS = ("moving", "moves", "going", "the", "to", "video", "of", "that", "is")


def build_tokenizer() -> CLIPTokenizer:
    """CLIP's byte-level BPE: one token for each word of the captions, and any other text by its bytes."""
    alphabet = sorted(ByteLevel.alphabet())
    merges: list[tuple[str, str]] = []

    def current() -> CLIPTokenizer:
        tokens = [*alphabet, *(byte + "</w>" for byte in alphabet), *map("".join, merges)]
        tokens = [*dict.fromkeys(tokens), "<|startoftext|>", "<|endoftext|>"]
        vocab = {token: index for index, token in enumerate(tokens)}
        return CLIPTokenizer(vocab=vocab, merges=list(merges), model_max_length=MAX_TOKENS)

    # A later merge ranks lower, so it cannot split a word that is already whole.
    for word in KEYWORDS + OTHER_WORDS:
        while len(pieces := current().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
    return current()


def caption(label: int, rng: random.Random) -> str:
    """A true caption. One in ten is empty, for guidance; others omit a keyword or hold unknown words."""
    kind = rng.random()
    if kind < 0.1:
        return ""
    if kind < 0.5:
        return prompt(label)
    colour, shape, direction = (word if rng.random() > 0.1 else "" for word in SUBJECTS[label])
    words = rng.choice(TEMPLATES).format(colour=colour, shape=shape, direction=direction).split()
    for _ in range(rng.randrange(3)):
        unknown = "".join(rng.choices(string.ascii_lowercase + "é,!", k=rng.randint(1, 8)))
        words.insert(rng.randint(0, len(words)), unknown)
    return " ".join(words)
