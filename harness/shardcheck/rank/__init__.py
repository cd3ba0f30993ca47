"""What runs in a rank. `fixtures` and `address` import no torch, as the plugin needs them too."""
