"""Times the candidates on the user's GPU, inside the ops of the user's model."""
