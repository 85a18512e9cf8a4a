"""Decoding data URLs, and the addresses from which media may be fetched."""

import asyncio
import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.errors import InvalidRequestError
from chiasm_gateway.media.data_urls import is_data_url, read_data_url
from chiasm_gateway.media.ssrf import is_public
from chiasm_gateway.openai.schema import ChatRequest

HEADERS = ["data:image/png;base64", " DATA:Image/JPEG;BASE64", "data:text/plain;charset=utf-8; base64", "data:;base64"]
SPELLINGS = [
    lambda data: base64.b64encode(data).decode(),
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    lambda data: quote(base64.b64encode(data), safe=""),
]


def read(url):
    return asyncio.run(read_data_url(url, "here"))


@given(st.binary(max_size=200), st.sampled_from(HEADERS), st.sampled_from(SPELLINGS))
def test_a_data_url_gives_its_bytes_however_it_is_written(data, header, spell):
    url = f"{header},{spell(data)}"
    assert is_data_url(url)
    assert read(url) == read(f"data:image/png,{quote(data)}") == data


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_data_url_of_several_slices(spell):
    data = bytes(range(251)) * 9001
    assert read(f"data:;base64,{spell(data)}") == data


@pytest.mark.parametrize(
    "url", ["data:image/png;base64", "data:;base64,AAAAA", "data:;base64,A=AAAAAA", "data:;base64,é"]
)
def test_a_broken_data_url_is_refused(url):
    with pytest.raises(InvalidRequestError, match="here"):
        read(url)


@pytest.mark.parametrize("slash", ["/", "\\/"])
@pytest.mark.parametrize("indent", [None, 2])
def test_long_data_urls_are_parsed_as_any_other_string(slash, indent):
    first, second = (f"data:image/png;base64,{letter * 2**21}" for letter in "Aé")
    quoted = json.dumps({"url": first})
    parts = [{"type": "image_url", "image_url": each} for each in ({"url": first}, second)]
    given = {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": quoted}]}]}
    body = json.dumps(given | {"chat_template_kwargs": {'a"url': first}}, ensure_ascii=False, indent=indent).replace(
        "/", slash
    )
    chat = ChatRequest.parse(body.encode())
    *images, text = chat.messages[0].content
    assert [*(each.source.url for each in images), text.text] == [first, second, quoted]
    assert chat.chat_template_kwargs == {'a"url': first}


NOT_PUBLIC = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.200 224.0.0.1
255.255.255.255 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1
2002:7f00:1:: 2001::1"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "172.32.0.1", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses(address):
    assert is_public(address)
