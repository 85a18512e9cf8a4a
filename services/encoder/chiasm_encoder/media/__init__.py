"""From a file's bytes to the pixels of its units. Pillow and FFmpeg run in worker processes, which import no torch."""
