"""What the costliest request under each limit takes, and what it does to a bystander's stream."""
