"""HTTP/2. Loaded with the first connection that speaks it."""
