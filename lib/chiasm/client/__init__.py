"""Blocking Python clients for the decoder's and the encoder's gRPC services. They need no torch.

Failures are raised as the classes in `chiasm.errors`. docs/grpc.md has examples.
"""

from chiasm.client.decoder import DecoderClient
from chiasm.client.encoder import EncoderClient
from chiasm.client.messages import RequestOptions, message, tool, tool_result
from chiasm.client.reply import Reply
from chiasm.output import Arguments, Call, Content, Reasoning

__all__ = [
    "Arguments",
    "Call",
    "Content",
    "DecoderClient",
    "EncoderClient",
    "Reasoning",
    "Reply",
    "RequestOptions",
    "message",
    "tool",
    "tool_result",
]
