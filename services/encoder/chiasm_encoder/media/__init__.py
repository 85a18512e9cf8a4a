"""Decodes image and video files into tiles. Pillow and FFmpeg run in worker processes, which import no torch."""
