"""The frame count in SmolVLM2's video prompt is spelled as its own processor spells it."""

import pytest

from chiasm_encoder.number_words import spell_number


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (1, "one"),
        (12, "twelve"),
        (19, "nineteen"),
        (20, "twenty"),
        (21, "twenty-one"),
        (40, "forty"),
        (64, "sixty-four"),
        (99, "ninety-nine"),
        (100, "one hundred"),
        (105, "one hundred and five"),
        (768, "seven hundred and sixty-eight"),
        (1000, "one thousand"),
        (1001, "one thousand and one"),
        (1099, "one thousand and ninety-nine"),
        (1100, "one thousand, one hundred"),
        (1201, "one thousand, two hundred and one"),
        (9999, "nine thousand, nine hundred and ninety-nine"),
    ],
)
def test_a_number_is_spelled_in_words(number, words):
    assert spell_number(number) == words
