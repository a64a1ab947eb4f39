"""What both ends of gRPC share: addresses, tokens, errors and column codecs."""
