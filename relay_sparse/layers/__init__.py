"""What a backend tunes: layers as plain data, and the matchers that find them."""
