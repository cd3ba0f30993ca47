"""torch.distributed.checkpoint: saving under one layout, and loading under another."""
