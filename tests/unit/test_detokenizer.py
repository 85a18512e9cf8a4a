from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from chiasm_decoder.detokenizer import Detokenizer

LETTERS = "abé🙂"


@given(st.text(LETTERS), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3), st.sets(st.integers(0, 40)))
def test_text_does_not_depend_on_where_tokens_end(text, stops, cuts):
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    stop = max((stop for stop in stops if text[: ends[0]].endswith(stop)), key=len) if ends else None

    data, detokenizer, said = text.encode(), Detokenizer(stops), ""
    for start, end in pairwise([0, *sorted(cuts), None]):
        if detokenizer.stop_string is None:
            said += detokenizer.add(data[start:end])
    assert detokenizer.stop_string == stop
    assert said + detokenizer.finish() == (text[: ends[0] - len(stop)] if stop else text)


def test_only_what_may_become_a_stop_string_is_held_back():
    detokenizer = Detokenizer(["END"])
    assert [detokenizer.add(piece) for piece in (b"an E", b"N", b"D?")] == ["an ", "", ""]
    detokenizer = Detokenizer(["END"])
    assert [detokenizer.add(piece) for piece in (b"an E", b"N", b"V")] == ["an ", "", "ENV"]


def test_a_stop_string_before_min_tokens_is_plain_text():
    detokenizer = Detokenizer(["ab"])
    assert detokenizer.add(b"ab", may_stop=False) + detokenizer.add(b"cab") == "abc"


def test_a_character_cut_by_the_end_is_left_out():
    detokenizer = Detokenizer()
    assert detokenizer.add("a🙂".encode()[:-1]) + detokenizer.finish() == "a"
