"""OpenAI's chat and completions APIs: their requests, and their responses."""
