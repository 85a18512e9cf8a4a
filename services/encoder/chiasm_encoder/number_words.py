"""Spells numbers in English words, for prompts that state a count."""

_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = {2: "twenty", 3: "thirty", 4: "forty", 5: "fifty", 6: "sixty", 7: "seventy", 8: "eighty", 9: "ninety"}


def spell_number(number: int) -> str:
    """Spells a positive integer below a million, as in "one thousand, two hundred and twenty-one".

    SmolVLM2's video prompt has the frame count in words, which its processor gets from the num2words package. The
    hyphens, commas and "and"s here must match that package's, or the model would see a different prompt.
    """
    if number < 20:
        return _BELOW_TWENTY[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return f"{_TENS[tens]}-{_BELOW_TWENTY[ones]}" if ones else _TENS[tens]

    scale, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, scale)
    words = f"{spell_number(count)} {name}"
    if rest == 0:
        return words
    separator = " and " if rest < 100 else ", "
    return words + separator + spell_number(rest)
