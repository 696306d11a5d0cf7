"""Damage of two kinds: to bytes, and to whole words, which leaves a text well-formed but absurd."""

import re

_WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+|\[[^][]*\]|\{[^{}]*\}')
_NUMBER = re.compile(rb"[0-9]+")
NUMBERS = (
    b"0",
    b"-1",
    b"17",
    b"4097",
    b"4294967296",
    b"9" * 19,
    b"9" * 20,
    b"9" * 5000,
    "\u0663\u00b2".encode(),
)
WORDS = (
    *b'null true [] {} [[]] [null] {"a":1} NaN 1e999 0.5 ~ *f !!set << ? .. / * ['.split(),
    *(rb'""', rb'"\u0000"', rb'"/\u0000"', rb'"\ud800"', rb'"\n"', b"\xff\xfe", b"[" * 2000),
    *NUMBERS,
)


def mutate(data, rng):
    for _ in range(rng.choice((1, 1, 2, 5))):
        pattern, choices = rng.choice(((_WORD, WORDS), (_NUMBER, NUMBERS), (None, None)))
        if spans := pattern and [found.span() for found in pattern.finditer(data)]:
            (start, end), new = rng.choice(spans), rng.choice(choices)
        else:
            start = rng.randint(0, len(data))
            end = start + rng.choice((0, 1, 1, 1, 4, 8, len(data)))
            width = min(end, len(data)) - start or 1
            new = rng.choice((b"", rng.randbytes(width), bytes(width), b"\xff" * width, data[start:end] * 2))
        data = data[:start] + new + data[end:]
    return data
