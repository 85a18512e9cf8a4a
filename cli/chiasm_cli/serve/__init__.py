"""`chiasm serve` and `chiasm pair`, which run the services as child processes on one machine."""
