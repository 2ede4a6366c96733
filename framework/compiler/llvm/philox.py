"""The Philox 4x64 generator of Salmon et al., with the ten rounds and the counters of NumPy's."""

from framework.compiler.llvm.builder import Register, signed
from prim.dtypes import float64

_ROUNDS = 10
_MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
_KEY_STEPS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)


def philox_block(number: Register, key: list[Register]) -> list[Register]:
    """Emit the four float64 draws of one block, for a key of two int64."""
    b = number.builder
    # NumPy advances the counter before its first block.
    words = [number + 1, *[b.index(0)] * 3]
    first, second = (b.index(signed(multiplier)) for multiplier in _MULTIPLIERS)
    for _ in range(_ROUNDS):
        words = [
            b.multiply_high(words[2], second) ^ words[1] ^ key[0],
            words[2] * second,
            b.multiply_high(words[0], first) ^ words[3] ^ key[1],
            words[0] * first,
        ]
        key = [word + signed(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [b.convert("sitofp", b.binary("lshr", word, 11), float64) * 2.0**-53 for word in words]
