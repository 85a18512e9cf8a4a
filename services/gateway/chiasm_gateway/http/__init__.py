"""What every HTTP request passes, whatever its API: authentication, admission, errors and telemetry."""
