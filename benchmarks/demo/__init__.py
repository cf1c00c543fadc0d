"""How the demo model is made: its clips, captions, architecture and training."""
