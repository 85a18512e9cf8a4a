"""A pytest plugin for `make test-fast`: importing torch or transformers fails, so the pure tests stay pure."""

import sys

sys.modules.update(torch=None, transformers=None)
