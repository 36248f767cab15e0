"""What answers a prompt, and how an inference server's reply is read."""
