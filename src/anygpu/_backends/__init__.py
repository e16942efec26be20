"""An emitter and a driver for each API, loaded on first use."""
