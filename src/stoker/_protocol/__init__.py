"""What client and server agree on: the key, messages, variants, platforms and signatures."""
