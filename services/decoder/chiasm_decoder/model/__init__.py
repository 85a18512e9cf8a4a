"""One transformer decoder. Each family of language models is a row of `variants`."""
