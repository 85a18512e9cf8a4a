"""The decoder service: builds prompts, schedules them over a paged KV cache and runs the language model.

A decoder has two main threads, and most packages belong to one of them:

- The asyncio event loop runs `server`, `prompt` and `encoder_client`. It admits a request, builds its prompt, fetches
  its media embeddings and streams its responses. Large prompts are rendered and tokenized on helper threads.
- The engine thread runs `engine`, `model` and `output`. In each step it schedules a batch, runs the model, samples, and
  detokenizes.

`engine/engine.py` is the line between them: commands go in through the methods of `Engine`, and events come back
through a `RequestListener`. `request` and `tokenizer` serve both sides, and `grammars` does its costly work in worker
processes.

To follow one request, read `server.service`, `server.preprocessor`, `server.response_stream` and `engine.engine`.
"""
