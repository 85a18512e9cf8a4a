"""What an API dialect hands to `MediaFetcher` for each image or video in a request."""

from typing import NamedTuple

from chiasm.v1.common_pb2 import Media


class MediaLink(NamedTuple):
    """A media URL whose bytes are still to be put into the request for the decoder."""

    param: str  # the URL's path in the client's request, as errors cite it: messages[0].content[1].image_url.url
    url: str
    media: Media  # the message, inside the decoder's request, that receives the bytes or their digest
