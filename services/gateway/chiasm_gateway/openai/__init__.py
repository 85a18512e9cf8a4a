"""The OpenAI dialect: chat completions, completions, models, and Chiasm's own routes that take the same messages.

`handlers` parses a request (`schema`), translates it for the decoder (`to_grpc`), and turns the decoder's responses
into OpenAI's JSON (`chat_response`, `completion_response`), either whole or as server-sent events (`sse`).
"""
